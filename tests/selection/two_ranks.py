"""Rank `sys.argv[1]` of two, which meet at port `sys.argv[2]`. Rank 1 lacks the compiled module."""

import contextlib
import sys
import time

import jax
import numpy as np
from jax._src import xla_bridge
from jax.experimental import multihost_utils

import levattn
from levattn.selection import ranks

rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
if rank == 1:
    sys.modules["levattn._native"] = None
ranks._FIRST_NOTICE = 0.1

assert not xla_bridge.backends_are_initialized()
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
mesh = jax.sharding.Mesh(jax.devices(), ("context",))
row = np.random.default_rng(0).normal(size=(1, 16, 1, 8)).astype(np.float32)


def squared_gradient(x, backend=None):
    def loss(x):
        return (levattn.attention(x, x, x, causal=True, backend=backend) ** 2).sum()

    return (jax.grad(loss)(x) ** 2).sum()


def together(**options):
    with jax.set_mesh(mesh):
        return jax.jit(lambda: squared_gradient(row, **options))()


@contextlib.contextmanager
def reporting(step):
    try:
        yield
    except (ValueError, levattn.BackendUnavailableError) as error:
        print(f"{step}:", *str(error).split())
    multihost_utils.sync_global_devices(step)


with reporting("alone"):  # while rank 1, which has traced nothing, waits in a collective
    if rank == 0:
        print("alone:", jax.jit(squared_gradient)(row))
with reporting("late"):
    while rank == 1 and not ranks.read("settings"):
        time.sleep(0.05)
    time.sleep(0.5 * rank)
    print("late:", together())
with reporting("race"):

    def slowly():
        multihost_utils.sync_global_devices("both have found nothing")
        return str(rank)

    print("race:", ranks.first_of_all("race", slowly))
with reporting("named"):
    together(backend="flash")
with reporting("later enable"):
    levattn.enable("auto")
    levattn.enable("auto", deterministic=rank == 1)
    together()

"""One of two ranks that describe their cards as H100s. Rank 1 cannot import the compiled module.

python two_ranks.py RANK PORT
"""

import dataclasses
import sys

import jax
from jax._src import xla_bridge
from jax.experimental import multihost_utils

import levattn
from levattn import arguments, dispatch, environment, machines, native

rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
machine = machines.MACHINES["h100"]
if rank == 1:
    sys.modules["levattn._native"] = None
    machine = dataclasses.replace(machine, build=native.load())
environment.current = lambda: machine

levattn.enable("auto")
assert not xla_bridge.backends_are_initialized()
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)


def decide(length, backend=None):
    q = jax.numpy.zeros((1, length, 2, 64), "bfloat16")
    problem, _ = arguments.normalise(q, q, q, causal=True, segment_ids=jax.numpy.arange(length))
    return dispatch.decide(problem, backend)


if rank == 0:  # while rank 1, which has traced nothing, waits in a collective
    print("alone:", decide(256))
multihost_utils.sync_global_devices("traced")
print("together:", decide(512))
decide(512, "flash")

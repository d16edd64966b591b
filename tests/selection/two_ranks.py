"""Rank `sys.argv[1]` of two, which meet at port `sys.argv[2]`. Rank 1 lacks the compiled module."""

import sys

import jax
import numpy as np
from jax._src import xla_bridge
from jax.experimental import multihost_utils

import levattn
from levattn.selection import agreement

rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
if rank == 1:
    sys.modules["levattn._native"] = None

levattn.enable("auto")
assert not xla_bridge.backends_are_initialized()
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
agreement._publish.__wrapped__()  # as after a restart


def attend(length, backend=None):
    ones = np.ones((1, length, 1, 8), np.float32)
    return float(levattn.attention(ones, ones, ones, backend=backend).sum())


if rank == 0:  # while rank 1, which has traced nothing, waits in a collective
    print("alone:", attend(2))
multihost_utils.sync_global_devices("traced")
print("together:", attend(4))
attend(4, "flash")

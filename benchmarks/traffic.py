"""The bytes that cross between two CPU processes for a window, static and as key ranges.

    python benchmarks/traffic.py --windows 128 512

It counts what Linux's loopback device carries, so nothing else on the machine may use that.
"""

import argparse
import logging
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import multihost_utils
from tabulate import tabulate

import levattn

HEADS, KV_HEADS, SIZE = 8, 2, 128
LOOPBACK = Path("/proc/net/dev")


def sent_so_far() -> int:
    multihost_utils.sync_global_devices("count")
    (line,) = (x for x in LOOPBACK.read_text().splitlines() if x.strip().startswith("lo:"))
    multihost_utils.sync_global_devices("counted")
    return int(line.partition(":")[2].split()[0])


def kibibytes(length: int, window: int, at_run_time: bool, strategy: str = "auto") -> float:
    """Of one forward and backward pass."""

    def loss(q: jax.Array, k: jax.Array, v: jax.Array, size: jax.Array) -> jax.Array:
        ranges = jnp.arange(length) + 1 - size, None
        mask = {"key_ranges": ranges} if at_run_time else {"window": window}
        out = levattn.attention(q, k, v, causal=True, context_strategy=strategy, **mask)
        return jnp.square(out).sum()

    split = jax.P(None, "context")
    q, k = (
        jnp.ones((1, length, n, SIZE), "bfloat16", out_sharding=split) for n in (HEADS, KV_HEADS)
    )
    step = jax.jit(jax.grad(loss, (0, 1, 2)))
    jax.block_until_ready(step(q, k, k, window))
    before = sent_so_far()
    jax.block_until_ready(step(q, k, k, window))
    return (sent_so_far() - before) / 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=16384)
    parser.add_argument("--windows", type=int, nargs="+", default=[128, 176, 512, 2048])
    parser.add_argument("--meet", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if (address := options.meet) is None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = "{}:{}".format(*free.getsockname())
        subprocess.Popen([sys.executable, *sys.argv, "--meet", address])
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(address, 2, bool(options.meet) * 1, coordinator_bind_address=address)
    logging.getLogger("levattn").setLevel(logging.ERROR)
    with jax.set_mesh(jax.make_mesh((2,), ("context",))):
        rows = [
            [w, *(kibibytes(options.length, w, *how) for how in ([False], [True], [True, "heads"]))]
            for w in options.windows
        ]
    if not options.meet:
        headers = ["window", "static, KiB", "as key ranges", "the same under heads"]
        print(tabulate(rows, headers, floatfmt=".0f"))


if __name__ == "__main__":
    main()

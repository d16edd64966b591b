"""Where `flash` spends a forward and backward pass on a GPU, and the clock that the card holds.

python benchmarks/kernel_times.py snowball-64k-packed one-key-head
"""

import argparse
import collections
import functools
import logging
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
from tabulate import tabulate

import attention
import inputs
import timing

STAGES = {"forward_pass": "forward", "query_stats": "stats", "prepare": "stats"}
STAGES |= {"finish_stats": "stats beside it"}
STAGES |= dict.fromkeys(("fused", "split", "key_pass", "query_pass"), "backward")
COLUMNS = "forward", "stats", "backward", "stats beside it", "other"


def milliseconds_by_kernel(work: Callable[[], Any]) -> collections.Counter[str]:
    spent: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    streams = [line for plane in profile.planes for line in plane.lines if "Stream" in line.name]
    for event in (event for stream in streams for event in stream.events):
        spent[event.name] += event.duration_ns / 1e6
    return spent


def clock_and_power() -> str:
    query = ["--query-gpu=clocks.sm,power.draw.instant", "--format=csv,noheader", "--id=0"]
    return subprocess.check_output(["nvidia-smi", *query], text=True).strip()


def measure(call: Callable[[], Any]) -> dict[str, Any]:
    """Over a second of calls, in which the card settles at its power limit."""
    seconds_each = timing.timer(call)
    seconds_each(1)
    count = 1 + int(1 / seconds_each(1))
    row: dict[str, Any] = dict.fromkeys(COLUMNS, 0.0)
    for name, spent in milliseconds_by_kernel(lambda: seconds_each(count)).items():
        row[next((STAGES[part] for part in STAGES if part in name), "other")] += spent / count
    with ThreadPoolExecutor() as pool:
        seconds_each(count // 2 + 1)
        reading = pool.submit(clock_and_power)
        while not reading.done():
            seconds_each(count // 10 + 1)
    return row | {"clock, power": reading.result()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="+", choices=attention.ALL)
    workloads = {name: attention.ALL[name] for name in parser.parse_args().workloads}
    logging.getLogger("levattn").setLevel(logging.ERROR)
    with ThreadPoolExecutor() as pool:
        runs = {n: attention.start_compiling(w, ["flash"], pool) for n, w in workloads.items()}
        drawn = {
            n: pool.submit(jax.jit(inputs.draw, static_argnums=0), w) for n, w in workloads.items()
        }
    rows = [
        {"ms": name} | measure(functools.partial(run["flash"].result(), *drawn[name].result()))
        for name, run in runs.items()
    ]
    print(jax.devices()[0].device_kind, tabulate(rows, "keys", "github", floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    main()

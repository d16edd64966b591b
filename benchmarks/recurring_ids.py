"""What segment ids that come back cost, beside distinct ids and the same mask given densely.

    python benchmarks/recurring_ids.py flash cudnn reference

Each time is of the forward and backward pass of causal rows.
"""

import argparse
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from tabulate import tabulate

import inputs
import levattn
import timing
from workloads import Workload


def patterns(length: int) -> dict[str, np.ndarray]:
    """Each is one row. Padding has the id -1."""
    positions, each = np.arange(length), length * 500 // 4096
    documents = np.where(positions < 30 + 8 * each, (positions - 30) // each, -1).clip(-1)
    return {
        "padding at both ends": documents,
        "padding after each document": np.where(positions % 512 < 500, positions // 512, -1),
        "short documents, each padded to 16": _padded_to(16, length),
        "two ids in turns of 64": positions // 64 % 2,
        "16 ids at random": np.random.default_rng(0).integers(16, size=length),
    }


def _padded_to(step: int, length: int) -> np.ndarray:
    sizes = np.random.default_rng(0).lognormal(np.log(150), 1, length).astype(int) + 1
    ids = np.stack([np.arange(length), np.full(length, -1)], 1)
    return np.repeat(ids.ravel(), np.stack([sizes, -sizes % step], 1).ravel())[:length]


def forms(row: np.ndarray, batch: int) -> dict[str, dict[str, Any]]:
    ids = np.tile(row.astype(np.int32), (batch, 1))
    distinct = (np.diff(ids, prepend=ids[:, :1]) != 0).cumsum(1, dtype=np.int32)
    return {
        "as given": {"segment_ids": ids},
        "distinct ids": {"segment_ids": distinct},
        "dense mask": {"mask": (ids[:, :, None] == ids[:, None])[:, None]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--shape", type=int, nargs=5, default=(8, 4096, 32, 8, 128))
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)
    w = Workload(*options.shape)
    floats, _, d_out = jax.jit(functools.partial(inputs.draw, w))()
    masks = {name: forms(row, w.batch) for name, row in patterns(w.length).items()}

    def lower(backend: str, arrays: dict[str, Any]) -> Any:
        attend = functools.partial(levattn.attention, causal=True, backend=backend)
        return timing.both_passes(lambda f, x: attend(**f, **x)).lower(floats, arrays, d_out)

    with ThreadPoolExecutor() as pool:
        kinds = {next(iter(arrays)): arrays for arrays in next(iter(masks.values())).values()}
        runs = {
            (backend, kind): pool.submit(lower(backend, arrays).compile)
            for backend in options.backends
            for kind, arrays in kinds.items()
        }
    rows = []
    for backend in options.backends:
        for name, each in masks.items():
            timers = {
                form: timing.timer(
                    functools.partial(
                        runs[backend, *arrays].result(), floats, jax.device_put(arrays), d_out
                    )
                )
                for form, arrays in each.items()
            }
            for timer in timers.values():
                timer(1)
            times = {form: 1000 * time for form, time in timing.take_turns(timers, 4).items()}
            rows.append({"backend": backend, "ms": name} | times)
    print(jax.devices()[0].device_kind, tabulate(rows, "keys", "github", floatfmt=".2f"), sep="\n")


if __name__ == "__main__":
    main()

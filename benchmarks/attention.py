"""Times forward + backward of one attention layer, for our backends and their peers.

    python benchmarks/attention.py --json results.json

flash-attn3-jax and stock Levanter are timed if they are installed.
"""

import argparse
import functools
import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import contenders
import inputs
import levattn
import timing
from contenders import CONTENDERS
from workloads import OTHER_CALLS, WORKLOADS, Workload

ALL = WORKLOADS | OTHER_CALLS


@jax.jit
def difference(ours: Any, theirs: Any) -> jax.Array:
    """The largest relative distance among the output and the gradients."""

    def distance(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.square(a).sum())

    return jnp.stack(jax.tree.leaves(jax.tree.map(distance, ours, theirs))).max()


def fits(run: Any) -> bool:
    """cuDNN's scratch memory does not, on a long row of many documents."""
    limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)
    return run.memory_analysis().temp_size_in_bytes < limit


def measure(runs: dict[str, Any], drawn: Any) -> dict[str, dict[str, float]]:
    runs = {name: run for name, run in runs.items() if fits(run)}
    calls = {n: functools.partial(run, *contenders.prepare(n, *drawn)) for n, run in runs.items()}
    first = next(contenders.layout(name, call()) for name, call in calls.items())
    distances = {
        n: float(difference(first, contenders.layout(n, call()))) for n, call in calls.items()
    }
    seconds = timing.take_turns({name: timing.timer(call) for name, call in calls.items()})
    return {
        name: {
            "difference": distances[name],
            "scratch_mib": run.memory_analysis().temp_size_in_bytes / 2**20,
            "ms": 1000 * seconds[name],
        }
        for name, run in runs.items()
    }


def start_compiling(w: Workload, names: list[str], pool: ThreadPoolExecutor) -> dict[str, Any]:
    futures = {}
    for name in names:
        try:
            if attend := CONTENDERS[name](w):
                shapes = jax.eval_shape(lambda name=name: contenders.prepare(name, *inputs.draw(w)))
                futures[name] = pool.submit(timing.both_passes(attend).lower(*shapes).compile)
        except levattn.BackendUnavailableError:
            continue
    return futures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=ALL, default=list(ALL))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)

    with ThreadPoolExecutor() as pool:
        draws = {
            n: pool.submit(jax.jit(functools.partial(inputs.draw, ALL[n])).lower().compile)
            for n in options.workloads
        }
        runs = {n: start_compiling(ALL[n], options.contenders, pool) for n in draws}

    report: dict[str, Any] = {"device": jax.devices()[0].device_kind, "workloads": {}}
    print(f"{report['device']}: ms for forward + backward (distance from the first's results)")
    for name, futures in runs.items():
        results = measure({n: f.result() for n, f in futures.items()}, draws[name].result()())
        report["workloads"][name] = {"flops": ALL[name].flops(), "contenders": results}
        cells = (f"{n} {r['ms']:.2f} ({r['difference']:.0e})" for n, r in results.items())
        print(f"{name:<22}{'  '.join(cells)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

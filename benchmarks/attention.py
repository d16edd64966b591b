"""Times forward + backward of one attention layer, for our backends and their peers.

    python benchmarks/attention.py --json results.json

flash-attn3-jax and stock Levanter are timed if they are installed.
"""

import argparse
import json
import logging
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import levattn
from contenders import CONTENDERS, Attend
from workloads import WORKLOADS, Workload

ROUNDS = 6
SECONDS_A_ROUND = 0.06


def shapes(w: Workload) -> tuple[dict[str, Any], Any, Any]:
    """The floats, the segment ids and the output's cotangent."""
    q = jax.ShapeDtypeStruct((w.batch, w.length, w.heads, w.size), jnp.bfloat16)
    kv = jax.ShapeDtypeStruct((w.batch, w.length, w.kv_heads, w.size), jnp.bfloat16)
    floats = {"q": q, "k": kv, "v": kv}
    if w.sinks:
        floats["sinks"] = jax.ShapeDtypeStruct((w.heads,), jnp.float32)
    ids = jax.ShapeDtypeStruct((w.batch, w.length), jnp.int32) if w.document_median else None
    return floats, ids, q


def lower_draw(w: Workload) -> jax.stages.Lowered:
    def draw() -> Any:
        keys = iter(jax.random.split(jax.random.key(0), 5))
        floats, ids, d_out = shapes(w)
        floats, d_out = jax.tree.map(
            lambda x: jax.random.normal(next(keys), x.shape).astype(x.dtype), (floats, d_out)
        )
        return floats, None if ids is None else w.segment_ids(), d_out

    return jax.jit(draw).lower()


def lower_both_passes(w: Workload, attend: Attend) -> jax.stages.Lowered:
    def both_passes(floats: Any, ids: Any, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda floats: attend(floats, ids), floats)
        return out, pull_back(d_out)[0]

    return jax.jit(both_passes).lower(*shapes(w))


@jax.jit
def difference(ours: Any, theirs: Any) -> jax.Array:
    """The largest relative distance among the output and the gradients."""

    def distance(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(jnp.square(a - b).sum() / jnp.square(a).sum())

    return jnp.stack(jax.tree.leaves(jax.tree.map(distance, ours, theirs))).max()


def seconds_each(run: Callable[..., Any], inputs: Any, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count - 1):
        run(*inputs)
    jax.block_until_ready(run(*inputs))
    return (time.perf_counter() - start) / count


def measure(runs: dict[str, Any], inputs: Any) -> dict[str, dict[str, float]]:
    """The contenders take turns, because a card's clock drifts with its power and heat."""
    first = next(iter(runs.values()))(*inputs)
    results, counts = {}, {}
    for name, run in runs.items():
        results[name] = {
            "difference": float(difference(first, run(*inputs))),
            "scratch_mib": run.memory_analysis().temp_size_in_bytes / 2**20,
        }
        counts[name] = 1 + int(SECONDS_A_ROUND / seconds_each(run, inputs, 1))
    names = list(runs)
    rounds = [
        {name: seconds_each(runs[name], inputs, counts[name]) for name in names[::direction]}
        for direction in (1, -1) * (ROUNDS // 2)
    ]
    for name in names:
        results[name]["ms"] = 1000 * statistics.median(seconds[name] for seconds in rounds)
    return results


def start_compiling(w: Workload, names: list[str], pool: ThreadPoolExecutor) -> dict[str, Any]:
    futures = {}
    for name in names:
        try:
            if attend := CONTENDERS[name](w):
                futures[name] = pool.submit(lower_both_passes(w, attend).compile)
        except levattn.BackendUnavailableError:
            continue
    return futures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)

    with ThreadPoolExecutor() as pool:
        draws = {n: pool.submit(lower_draw(WORKLOADS[n]).compile) for n in options.workloads}
        runs = {n: start_compiling(WORKLOADS[n], options.contenders, pool) for n in draws}

    report: dict[str, Any] = {"device": jax.devices()[0].device_kind, "workloads": {}}
    print(f"{report['device']}: ms for forward + backward (distance from the first's results)")
    for name, futures in runs.items():
        results = measure({n: f.result() for n, f in futures.items()}, draws[name].result()())
        report["workloads"][name] = {"flops": WORKLOADS[name].flops(), "contenders": results}
        cells = (f"{n} {r['ms']:.2f} ({r['difference']:.0e})" for n, r in results.items())
        print(f"{name:<20}{'  '.join(cells)}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()

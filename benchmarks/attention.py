"""Times forward + backward of one attention layer, for our backends and their peers.

    python benchmarks/attention.py --json results.json

flash-attn3-jax and stock Levanter are timed if they are installed. PyTorch's FlashAttention-2 and
flex attention are timed if `--contenders` names them, as `fa2` and `flex`.
"""

import argparse
import contextlib
import functools
import json
import logging
import math
import sys
from collections.abc import Callable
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
PYTORCH_PEERS = ("fa2", "flex")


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


def measure(
    runs: dict[str, Any], drawn: Any, elsewhere: dict[str, timing.Timer], rounds: int
) -> dict[str, dict[str, float]]:
    """The contenders in other processes draw their own inputs, so they have only a time."""
    runs = {name: run for name, run in runs.items() if fits(run)}
    calls = {n: functools.partial(run, *contenders.prepare(n, *drawn)) for n, run in runs.items()}
    first = next(contenders.layout(name, call()) for name, call in calls.items())
    facts = {
        name: {
            "difference": float(difference(first, contenders.layout(name, call()))),
            "scratch_mib": runs[name].memory_analysis().temp_size_in_bytes / 2**20,
        }
        for name, call in calls.items()
    }
    timers = {name: timing.timer(call) for name, call in calls.items()} | elsewhere
    seconds = timing.take_turns(timers, rounds)
    return {name: facts.get(name, {}) | {"ms": 1000 * time} for name, time in seconds.items()}


def describe(name: str, result: dict[str, float]) -> str:
    distance = f" ({result['difference']:.0e})" if "difference" in result else ""
    return f"{name} {result['ms']:.2f}{distance}"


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


def compare(options: argparse.Namespace, peers: dict[str, Callable[..., str]]) -> None:
    own = [name for name in options.contenders if name not in peers]
    with ThreadPoolExecutor() as pool:
        draws = {
            n: pool.submit(jax.jit(functools.partial(inputs.draw, ALL[n])).lower().compile)
            for n in options.workloads
        }
        runs = {n: start_compiling(ALL[n], own, pool) for n in draws}
    taken = {peer: ask().split() for peer, ask in peers.items()}

    report: dict[str, Any] = {"device": jax.devices()[0].device_kind, "workloads": {}}
    print(f"{report['device']}: ms for forward + backward (distance from the first's results)")
    for name, futures in runs.items():
        elsewhere = {p: timing.asked(ask, name) for p, ask in peers.items() if name in taken[p]}
        compiled = {n: future.result() for n, future in futures.items()}
        results = measure(compiled, draws[name].result()(), elsewhere, options.rounds)
        report["workloads"][name] = {"flops": ALL[name].flops(), "contenders": results}
        print(f"{name:<22}{'  '.join(describe(*result) for result in results.items())}", flush=True)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=ALL, default=list(ALL))
    parser.add_argument(
        "--contenders", nargs="+", choices=[*CONTENDERS, *PYTORCH_PEERS], default=list(CONTENDERS)
    )
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)

    server = [sys.executable, str(Path(__file__).with_name("pytorch_peers.py"))]
    with contextlib.ExitStack() as stack:
        peers = {
            name: stack.enter_context(timing.started([*server, name, *options.workloads]))
            for name in options.contenders
            if name in PYTORCH_PEERS
        }
        compare(options, peers)


if __name__ == "__main__":
    main()

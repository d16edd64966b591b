"""Times forward + backward on a CPU, beside stock Levanter, PyTorch and XLA's matrix product.

    python benchmarks/cpu.py --pytorch /path/to/a/python/that/has/torch

It then measures peak memory at each workload's length and at 10 times that (Linux only).
"""

import argparse
import contextlib
import dataclasses
import json
import logging
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tabulate import tabulate

import contenders
import timing
from cpu_workloads import CPU_WORKLOADS
from timing import Timer
from workloads import Workload

PRODUCT_SIZE = 3072
PAUSE = 0.05
"""Idle threads spin for a while, which would slow the next contender."""


def draw(w: Workload, make: Callable[[tuple[int, ...]], Any]) -> tuple[Any, Any, Any]:
    """The floats, the other arrays and the output's cotangent."""
    q, k, v, d_out = (
        make((w.batch, w.length, heads, w.size))
        for heads in (w.heads, w.kv_heads, w.kv_heads, w.heads)
    )
    ids = {"segment_ids": jnp.asarray(w.segment_ids())} if w.document_median else {}
    return {"q": q, "k": k, "v": v}, ids, d_out


def normal(shape: tuple[int, ...]) -> jax.Array:
    return jnp.asarray(np.random.default_rng().standard_normal(shape, np.float32))


def compile_both_passes(w: Workload, name: str) -> Any:
    shapes = jax.eval_shape(lambda: contenders.prepare(name, *draw(w, jnp.zeros)))
    return timing.both_passes(contenders.CONTENDERS[name](w)).lower(*shapes).compile()


def jax_timer(function: Callable[..., Any], *inputs: Any) -> Timer:
    return timing.timer(lambda: function(*inputs))


def measure_speed(workload: str, pytorch: str | None, rounds: int) -> dict[str, dict[str, float]]:
    w = CPU_WORKLOADS[workload]
    inputs, square = draw(w, normal), normal((PRODUCT_SIZE, PRODUCT_SIZE))
    names = ("flash", "reference", "stock")
    timers = {
        name: jax_timer(compile_both_passes(w, name), *contenders.prepare(name, *inputs))
        for name in names
    }
    with contextlib.ExitStack() as stack:
        if pytorch:
            script = str(Path(__file__).with_name("cpu_pytorch.py"))
            ask = stack.enter_context(timing.started([pytorch, script]))
            timers[f"PyTorch {ask(workload)}"] = lambda _: float(ask("again"))
        timers["matrix product"] = jax_timer(jax.jit(jnp.matmul), square, square)
        seconds = timing.take_turns(timers, rounds, PAUSE)
    flops = dict.fromkeys(seconds, w.flops()) | {"matrix product": 2.0 * PRODUCT_SIZE**3}
    return {n: {"ms": 1000 * s, "gflops": flops[n] / s / 1e9} for n, s in seconds.items()}


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def peak_memory(w: Workload) -> float:
    """MiB by which a process grows at its peak: inputs, results and all working memory."""
    logging.getLogger("levattn").setLevel(logging.ERROR)
    run = compile_both_passes(w, "flash")
    ones = jax.jit(jnp.ones, static_argnums=0)
    fillers = draw(w, lambda shape: ones.lower(shape).compile())
    Path("/proc/self/clear_refs").write_text("5")  # forget the compiler's peak
    before = resident_mib("VmRSS")
    jax.block_until_ready(run(*jax.tree.map(lambda x: x() if callable(x) else x, fillers)))
    return resident_mib("VmHWM") - before


def measure_memory(w: Workload) -> dict[int, float]:
    """Each length gets a new process, so that it finds no freed memory to reuse."""
    lengths = (w.length, 10 * w.length)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        peaks = pool.map(peak_memory, [dataclasses.replace(w, length=n) for n in lengths])
        return dict(zip(lengths, peaks, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pytorch", metavar="PYTHON", help="an interpreter that imports torch")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-memory", action="store_true", help="measure speed only")
    parser.add_argument("--json", type=Path, help="write the results here too")
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)

    report: dict[str, Any] = {}
    for name, w in CPU_WORKLOADS.items():
        speeds = measure_speed(name, options.pytorch, options.rounds)
        report[name] = {"speed": speeds}
        own = speeds["flash"]["gflops"]
        rows = [(n, r["ms"], r["gflops"], own / r["gflops"]) for n, r in speeds.items()]
        headers = (name, "ms", "GFLOP/s", "flash's rate over this one's")
        print(tabulate(rows, headers, "plain", ("", ".1f", ".1f", ".2f")), flush=True)
        if not options.no_memory:
            report[name]["peak_mib"] = peaks = measure_memory(w)
            for length, peak in peaks.items():
                print(f"  flash's peak at length {length}: {peak:.0f} MiB", flush=True)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    # Left alone, JAX prefers a GPU, and Levanter contacts wandb and a cloud metadata server.
    os.environ |= {"JAX_PLATFORMS": "cpu", "WANDB_MODE": "disabled"}
    os.environ.setdefault("MARIN_PREFIX", tempfile.gettempdir())
    jax.config.update("jax_platforms", "cpu")
    main()

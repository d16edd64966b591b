"""Times `levattn.dot_product_attention` beside the `jax.nn` function that it replaces.

python benchmarks/everyday.py            # the everyday calls
python benchmarks/everyday.py --sweep    # a search for cliffs, which ends with the worst
"""

import argparse
import functools
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np

import attention
import kernel_times
import levattn
import timing
from everyday_calls import EVERYDAY, SWEEP, Call

ALL = EVERYDAY | SWEEP
CONTENDERS = {
    "levattn": levattn.dot_product_attention,
    "cudnn": functools.partial(jax.nn.dot_product_attention, implementation="cudnn"),
    "xla": functools.partial(jax.nn.dot_product_attention, implementation="xla"),
}
CHAIN = 8
"""Calls in one program, each with its own keys, as one alone would be timed by its dispatch."""


def draw(c: Call) -> tuple[jax.Array, list[dict[str, jax.Array]], dict[str, jax.Array]]:
    """The queries, each call's other arrays to differentiate, and those that all share."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 3))

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape).astype(c.dtype)

    q, k = normal(c.batch, c.queries, c.heads, c.size), normal(c.batch, c.keys, c.kv_heads, c.size)
    bias = {"bias": normal(*c.dense_shape(c.bias))} if c.bias else {}
    each = [{"key": jnp.roll(k, n, 3), "value": jnp.roll(-k, n, 1)} | bias for n in range(CHAIN)]
    shared = {}
    if c.lengths:
        lengths = np.random.default_rng(0).integers(c.keys // 2, c.keys + 1, c.batch, np.int32)
        shared["key_value_seq_lengths"] = jnp.asarray(lengths)
    if c.mask:
        shared["mask"] = jax.random.bernoulli(next(keys), 0.9, c.dense_shape(c.mask))
    return q, each, shared


def chain(c: Call, attend: Callable[..., jax.Array]) -> Any:
    def run(q: jax.Array, each: list[Any], shared: dict[str, jax.Array]) -> Any:
        @jax.jit  # so that it is traced once
        def one_call(x: jax.Array, floats: Any) -> tuple[jax.Array, Any]:
            def forward(x: jax.Array, floats: Any) -> jax.Array:
                return attend(x, **floats, **shared, is_causal=c.causal)

            if c.forward_only:
                return forward(x, floats), None
            out, pull_back = jax.vjp(forward, x, floats)
            return out, pull_back(q)

        x, found = q, []
        for floats in each:
            x, gradients = one_call(x, floats)
            found.append((x, gradients))
        return found

    return jax.jit(run)


def compiled(c: Call, name: str, pool: ThreadPoolExecutor) -> Callable[[], Any]:
    """Starts compiling. The result waits for the program, which is None for a refused call."""
    try:
        lowered = chain(c, CONTENDERS[name]).lower(*jax.eval_shape(functools.partial(draw, c)))
    except (RuntimeError, ValueError, TypeError):
        if name == "levattn":
            raise
        return lambda: None
    future = pool.submit(lowered.compile)
    return lambda: None if name != "levattn" and future.exception() else future.result()


def measure(runs: dict[str, Any], drawn: Any, options: argparse.Namespace) -> tuple[float, str]:
    """Our time over the best other's, and a line of the times."""
    calls = {n: functools.partial(x, *drawn) for n, x in runs.items() if x and attention.fits(x)}
    firsts = [jax.block_until_ready(call())[0] for call in calls.values()]
    seconds = timing.take_turns({n: timing.timer(x) for n, x in calls.items()}, options.rounds)
    ours = seconds["levattn"]
    ratio = ours / min((x for name, x in seconds.items() if name != "levattn"), default=np.nan)
    words = [f"{name} {1000 * time / CHAIN:.3f}" for name, time in seconds.items()]
    line = f"{ratio:.2f}  {'  '.join(words)}  ({distance(firsts[-1], firsts[0]):.0e})"
    if options.profile:
        spent = kernel_times.milliseconds_by_kernel(
            lambda: jax.block_until_ready(calls["levattn"]())
        )
        line += "".join(f"\n{ms / CHAIN:34.3f}  {n[:100]}" for n, ms in spent.most_common(6))
    return ratio, line


@jax.jit
def distance(expected: Any, found: Any) -> jax.Array:
    """Of all arrays as one, as a gradient may be zero but for rounding."""
    a, b = (jax.flatten_util.ravel_pytree(x)[0] for x in (expected, found))
    return attention.difference(a, b)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", nargs="+", choices=ALL, default=list(EVERYDAY))
    parser.add_argument("--sweep", dest="calls", action="store_const", const=list(SWEEP))
    parser.add_argument("--peers", nargs="*", choices=("cudnn", "xla"), default=["cudnn", "xla"])
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--profile", action="store_true", help="also list our busiest kernels")
    options = parser.parse_args()
    logging.getLogger("levattn").setLevel(logging.ERROR)

    draws, runs = {}, {}
    with ThreadPoolExecutor() as pool:
        for name in options.calls:
            draws[name] = pool.submit(jax.jit(functools.partial(draw, ALL[name])).lower().compile)
            runs[name] = {n: compiled(ALL[name], n, pool) for n in ("levattn", *options.peers)}
    print(f"{jax.devices()[0].device_kind}: our time over the best other's, ms, and the distance")
    ratios = {}
    for name, waits in runs.items():
        programs = {n: wait() for n, wait in waits.items()}
        ratios[name], line = measure(programs, draws[name].result()(), options)
        print(f"{name:<22}{line}", flush=True)
    worst = sorted(ratios.items(), key=lambda item: -np.nan_to_num(item[1]))[:8]
    print("The worst:", ", ".join(f"{name} {ratio:.2f}" for name, ratio in worst))


if __name__ == "__main__":
    main()

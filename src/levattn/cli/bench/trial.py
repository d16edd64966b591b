"""Times one backend's forward and backward pass on made-up inputs, and checks its results."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from levattn.backends.runner import Runner
from levattn.cli.bench import stock
from levattn.machines import detection
from levattn.problem import Problem, arguments, oracle
from levattn.request import AttentionBackend

_BATCHES = 5
_SECONDS_A_BATCH = 0.1
_CHECKED_QUERIES = 128


@dataclass(frozen=True)
class Inputs:
    """The keywords of `levattn.attention`, by how a compiled function takes them."""

    problem: Problem
    floats: dict[str, Any]
    """Differentiated."""
    arrays: dict[str, Any]
    """Also run-time inputs, so preparing the mask counts in the time."""
    d_out: jax.Array

    @staticmethod
    def draw(problem: Problem, document_length: int) -> "Inputs":
        p, keys = problem, iter(jax.random.split(jax.random.key(0), 6))

        def normal(length: int, heads: int, size: int) -> jax.Array:
            return jax.random.normal(next(keys), (p.batch, length, heads, size), p.dtype)

        floats = {
            "q": normal(p.q_len, p.heads, p.head_size),
            "k": normal(p.kv_len, p.kv_heads, p.head_size),
            "v": normal(p.kv_len, p.kv_heads, p.value_size),
        }
        arrays: dict[str, Any] = {}
        if p.has_sinks:
            floats["sinks"] = jax.random.normal(next(keys), (p.heads,))
        if p.dropout_rate:
            arrays["dropout_key"] = next(keys)
        # A shard of a long row is timed as its last, which has the most keys to see.
        offset = max(p.kv_len - p.q_len, 0) if p.shifted and p.causal and not p.window else 0
        if p.shifted and p.causal:
            arrays["causal_offset"] = jnp.int32(offset)
        if p.packed:
            ids = _documents(p.batch, max(p.q_len, p.kv_len), document_length)
            arrays["segment_ids"] = ids[:, offset : offset + p.q_len], ids[:, : p.kv_len]
        return Inputs(p, floats, arrays, normal(p.q_len, p.heads, p.value_size))

    @property
    def static(self) -> dict[str, Any]:
        names = ("causal", "window", "bidirectional_window", "scale", "soft_cap", "dropout_rate")
        return {name: getattr(self.problem, name) for name in names}


@dataclass(frozen=True)
class Measurement:
    milliseconds: float
    """The median over batches of calls."""
    scratch_bytes: int
    """All the memory that the compiled function needs beside its inputs and results."""
    error: float | None
    """The largest in the output or a gradient. None where the oracle cannot follow."""
    within_tolerance: bool | None


def measure(name: str, inputs: Inputs) -> Measurement:
    tf32 = detection.current().platform != "cpu" and inputs.problem.precision is None
    is_stock = name == "levanter"
    attend = stock.attend if is_stock else functools.partial(_ours, AttentionBackend(name))
    # Each gets its arrays as its users have them, and the change of layout is not timed.
    layout = stock.swap_layout if is_stock else lambda arrays: arrays

    @jax.jit
    def both_passes(floats: Any, arrays: Any, d_out: jax.Array) -> dict[str, jax.Array]:
        out, pull_back = jax.vjp(
            lambda floats: attend(inputs.problem, **floats, **arrays, **inputs.static), floats
        )
        return {"out": out, **pull_back(d_out)[0]}

    floats, d_out = layout((inputs.floats, inputs.d_out))
    compiled: Any = both_passes.lower(floats, inputs.arrays, d_out).compile()
    milliseconds = 1000 * seconds_a_call(lambda: compiled(floats, inputs.arrays, d_out))

    def run(d_out: jax.Array) -> Any:
        return layout(compiled(floats, inputs.arrays, layout(d_out)))

    scratch = compiled.memory_analysis().temp_size_in_bytes
    if is_stock and inputs.problem.dropout_rate:  # it drops other weights than we do
        return Measurement(milliseconds, scratch, None, None)
    deviations = _deviations(run, inputs, tf32).values()
    error = float(np.max([deviation.error for deviation in deviations]))
    return Measurement(milliseconds, scratch, error, all(d.ok for d in deviations))


def _documents(batch: int, length: int, median: int) -> jax.Array:
    """Segment ids for documents of log-normal length, cut into rows."""
    sizes = np.random.default_rng(0).lognormal(np.log(median), 1.0, batch * length)
    ends = np.cumsum(np.maximum(sizes.astype(np.int64), 1))
    ids = np.searchsorted(ends, np.arange(batch * length), side="right").reshape(batch, length)
    return jnp.asarray(ids - ids[:, :1], jnp.int32)


def seconds_a_call(call: Callable[[], Any]) -> float:
    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    seconds_each(1)  # the first call loads kernels and allocates
    count = 1 + int(_SECONDS_A_BATCH / seconds_each(1))
    return statistics.median(seconds_each(count) for _ in range(_BATCHES))


def _deviations(run: Callable[..., Any], inputs: Inputs, tf32: bool) -> dict[str, oracle.Deviation]:
    """Only some queries of the first row and key head get a cotangent, so the oracle is small."""
    problem = inputs.problem
    sample = np.unique(np.linspace(0, problem.q_len - 1, _CHECKED_QUERIES).astype(int))
    queries, keys = np.s_[:1, sample, : problem.group], np.s_[:1, :, :1]
    parts = {"out": queries, "q": queries, "k": keys, "v": keys, "sinks": np.s_[: problem.group]}

    def part_of(arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: np.asarray(x[parts[name]]) for name, x in arrays.items()}

    d_out = inputs.d_out[queries]
    got = run(jnp.zeros_like(inputs.d_out).at[queries].set(d_out))
    call = part_of(inputs.floats) | inputs.arrays | inputs.static
    if problem.packed:
        q_ids, kv_ids = call["segment_ids"]
        call["segment_ids"] = q_ids[:1, sample], kv_ids[:1]
    return oracle.compare(part_of(got), d_out, positions=sample, tf32=tf32, **call)


def _ours(backend: AttentionBackend, problem: Problem, **call: Any) -> jax.Array:
    return Runner(backend, detection.current()).attend(problem, arguments.normalise(**call)[1]).out

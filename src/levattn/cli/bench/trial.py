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

from levattn import request
from levattn.problem import Problem, arguments, oracle
from levattn.request import AttentionBackend
from levattn.selection import dispatch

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
    attend = stock if name == "levanter" else functools.partial(_ours, AttentionBackend(name))

    @jax.jit
    def both_passes(floats: Any, arrays: Any, d_out: jax.Array) -> dict[str, jax.Array]:
        out, pull_back = jax.vjp(
            lambda floats: attend(inputs.problem, **floats, **arrays, **inputs.static), floats
        )
        return {"out": out, **pull_back(d_out)[0]}

    compiled: Any = both_passes.lower(inputs.floats, inputs.arrays, inputs.d_out).compile()
    run = functools.partial(compiled, inputs.floats, inputs.arrays)
    milliseconds = 1000 * _time(lambda: run(inputs.d_out))
    scratch = compiled.memory_analysis().temp_size_in_bytes
    if name == "levanter" and inputs.problem.dropout_rate:  # it drops other weights than we do
        return Measurement(milliseconds, scratch, None, None)
    deviations = _deviations(run, inputs).values()
    error = float(np.max([deviation.error for deviation in deviations]))
    return Measurement(milliseconds, scratch, error, all(d.ok for d in deviations))


def _documents(batch: int, length: int, median: int) -> jax.Array:
    """Segment ids for documents of log-normal length, cut into rows."""
    sizes = np.random.default_rng(0).lognormal(np.log(median), 1.0, batch * length)
    ends = np.cumsum(np.maximum(sizes.astype(np.int64), 1))
    ids = np.searchsorted(ends, np.arange(batch * length), side="right").reshape(batch, length)
    return jnp.asarray(ids - ids[:, :1], jnp.int32)


def _time(call: Callable[[], Any]) -> float:
    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    seconds_each(1)  # the first call loads kernels and allocates
    count = 1 + int(_SECONDS_A_BATCH / seconds_each(1))
    return statistics.median(seconds_each(count) for _ in range(_BATCHES))


def _deviations(run: Callable[..., Any], inputs: Inputs) -> dict[str, oracle.Deviation]:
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
    return oracle.compare(part_of(got), d_out, positions=sample, **call)


def _ours(backend: AttentionBackend, problem: Problem, **call: Any) -> jax.Array:
    return dispatch.run(backend, problem, arguments.normalise(**call)[1])


def stock(problem: Problem, **call: Any) -> jax.Array:
    """Levanter's default dispatch, with the axes that its Llama uses."""
    import haliax as hax
    from levanter.layers.attention import AttentionMask, dot_product_attention

    heads = ("kv_head", "q_heads_per_group")
    q_axes = ("batch", "position", *heads, "head_size")
    kv_axes = ("batch", "key_position", "kv_head", "head_size")
    q = call["q"].reshape(problem.batch, problem.q_len, problem.kv_heads, problem.group, -1)
    mask = AttentionMask(
        is_causal=problem.causal,
        sliding_window=problem.window,
        bidirectional_window=problem.bidirectional_window,
        causal_offset=hax.named(call["causal_offset"], ()) if "causal_offset" in call else None,
    )
    if problem.packed:
        q_ids, kv_ids = call["segment_ids"]
        mask = mask.with_segment_ids(hax.named(q_ids, q_axes[:2]), hax.named(kv_ids, kv_axes[:2]))
    sinks = hax.named(call["sinks"].reshape(q.shape[2:4]), heads) if problem.has_sinks else None
    with request.using(request.Settings()):
        out = dot_product_attention(
            "position",
            "key_position",
            "head_size",
            hax.named(q, q_axes),
            hax.named(call["k"], kv_axes),
            hax.named(call["v"], kv_axes),
            mask=mask,
            dropout=problem.dropout_rate,
            inference=not problem.dropout_rate,
            prng=call.get("dropout_key"),
            logits_soft_cap=problem.soft_cap,
            scaling_factor=problem.scale,
            attn_sink=sinks,
        )
    return out.rearrange(q_axes).array.reshape(*call["q"].shape[:3], -1)

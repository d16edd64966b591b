"""A forward and a backward pass on made-up inputs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from levattn.backends.runner import Runner
from levattn.problem import LLAMA_LAYER, Problem, arguments, oracle

_CHECKED_QUERIES = 128
_TINY: Any = {"q_len": 128, "kv_len": 128, "head_size": 64, "value_size": 64, "scale": 0.125}
PROBED = [
    dataclasses.replace(LLAMA_LAYER, batch=1, heads=2, kv_heads=1, packed=packed, **_TINY)
    for packed in (True, False)  # cuDNN builds another graph for each
]


class Trial:
    def __init__(self, problem: Problem, document_length: int) -> None:
        p, random = problem, np.random.default_rng(0)

        def normal(length: int, heads: int, size: int) -> np.ndarray:
            return random.standard_normal((p.batch, length, heads, size), "f4").astype(p.dtype)

        floats = {
            "q": normal(p.q_len, p.heads, p.head_size),
            "k": normal(p.kv_len, p.kv_heads, p.head_size),
            "v": normal(p.kv_len, p.kv_heads, p.value_size),
        }
        arrays: dict[str, Any] = {}  # run-time inputs too, so preparing the mask counts in a time
        if p.has_sinks:
            floats["sinks"] = random.standard_normal(p.heads, "f4")
        if p.dropout_rate:
            arrays["dropout_key"] = jax.random.key(0)
        # A shard of a long row is timed as its last, which has the most keys to see.
        offset = max(p.kv_len - p.q_len, 0) if p.shifted and p.causal else 0
        if p.shifted and p.causal:
            arrays["causal_offset"] = np.int32(offset)
        if p.packed:
            ids = _documents(p.batch, max(p.q_len, p.kv_len), document_length)
            arrays["segment_ids"] = ids[:, offset : offset + p.q_len], ids[:, : p.kv_len]
        names = ("causal", "window", "bidirectional_window", "scale", "soft_cap", "dropout_rate")
        self.problem, self.static = p, {name: getattr(p, name) for name in names}
        self.arguments = floats, arrays, normal(p.q_len, p.heads, p.value_size)

    @staticmethod
    def attend(runner: Runner, problem: Problem, **call: Any) -> jax.Array:
        return runner.attend(problem, arguments.normalise(**call)[1]).out

    def program(self, attend: Callable[..., jax.Array]) -> Any:
        def both_passes(floats: Any, arrays: Any, d_out: jax.Array) -> dict[str, jax.Array]:
            out, pull_back = jax.vjp(
                lambda floats: attend(self.problem, **floats, **arrays, **self.static), floats
            )
            return {"out": out, **pull_back(d_out)[0]}

        return jax.jit(both_passes)

    def deviations(self, run: Callable[..., Any], tf32: bool) -> dict[str, oracle.Deviation]:
        """Only some queries of one row and key head get a cotangent, so the oracle is small."""
        p, (floats, arrays, d_out) = self.problem, self.arguments
        sample = np.unique(np.linspace(0, p.q_len - 1, _CHECKED_QUERIES).astype(int))
        queries, keys = np.s_[:1, sample, : p.group], np.s_[:1, :, :1]
        parts: Any = {"out": queries, "q": queries, "k": keys, "v": keys, "sinks": np.s_[: p.group]}

        def part_of(arrays: dict[str, Any]) -> dict[str, Any]:
            return {name: np.asarray(x)[parts[name]] for name, x in arrays.items()}

        sparse = np.zeros_like(d_out)
        sparse[queries] = d_out[queries]
        got, call = part_of(run(floats, arrays, sparse)), part_of(floats) | arrays | self.static
        if p.packed:
            q_ids, kv_ids = call["segment_ids"]
            call["segment_ids"] = q_ids[:1, sample], kv_ids[:1]
        found = oracle.compare(got, d_out[queries], positions=sample, tf32=tf32, **call)
        return {"the output" if n == "out" else f"the gradient of {n}": x for n, x in found.items()}


def _documents(batch: int, length: int, median: int) -> np.ndarray:
    """Segment ids for documents of log-normal length, cut into rows."""
    sizes = np.random.default_rng(0).lognormal(np.log(median), 1.0, batch * length)
    ends = np.cumsum(np.maximum(sizes.astype(np.int64), 1))
    ids = np.searchsorted(ends, np.arange(batch * length), side="right").reshape(batch, length)
    return (ids - ids[:, :1]).astype(np.int32)

"""Dense attention and its gradients in NumPy, and the error that a backend may have against them.

It shares no mask code with the backends, and it compiles nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from levattn.problem import dropout

Results = Mapping[str, Any]
"""The output under "out", and each gradient under its argument's name."""

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


@dataclass(frozen=True)
class Deviation:
    error: float
    """The largest absolute one. NaN if any element is."""
    allowed: float

    @property
    def ok(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        return f"{self.error:.3g} (allowed: {self.allowed:.3g})"


def compare(got: Results, d_out: Any, **call: Any) -> dict[str, Deviation]:
    """Judges a backend's results for `call`, the keywords of `evaluate`.

    A backend may err twice as much as attention computed plainly in the inputs' dtype (three times
    with a soft cap), plus the rounding of the result and the noise of float32 sums.
    """
    dtype = call["q"].dtype
    exact, plain = evaluate(d_out, **call), evaluate(d_out, rounded=True, **call)
    factor = 2 if call.get("soft_cap") is None else 3
    deviations = {}
    for name, expected in exact.items():
        result = np.asarray(got[name]).astype(expected.dtype)
        if result.shape != expected.shape:
            raise ValueError(f"{name} has the shape {result.shape}, not {expected.shape}.")
        largest = np.abs(expected).max()
        floor = float(jnp.finfo(dtype).eps) / 2 * largest + 2e-5 * max(largest, 1)
        deviations[name] = Deviation(
            error=float(np.abs(result - expected).max()),
            allowed=float(factor * np.abs(plain[name] - expected).max() + floor),
        )
    return deviations


def evaluate(
    d_out: Any,
    *,
    q: Any,
    k: Any,
    v: Any,
    bias: Any = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    positions: np.ndarray | None = None,
    rounded: bool = False,
    **masks: Any,
) -> dict[str, np.ndarray]:
    """The results of `levattn.attention` with these keywords, under the cotangent `d_out`.

    With `positions`, whatever has a query axis holds only those queries, which keeps long rows
    affordable. `rounded` rounds every intermediate array to the inputs' dtype.
    """
    narrow = q.dtype
    wide = np.float32 if narrow.itemsize == 2 else np.float64

    def store(x: np.ndarray) -> np.ndarray:
        return x.astype(narrow).astype(wide) if rounded else x

    batch, q_len, heads, size = q.shape
    kv_len, kv_heads = k.shape[1:3]
    positions = np.arange(q_len) if positions is None else positions
    scale = size**-0.5 if scale is None else float(scale)
    q, k, v, d_out = (np.asarray(x).astype(wide).swapaxes(1, 2) for x in (q, k, v, d_out))
    k, v = (np.repeat(x, heads // kv_heads, axis=1) for x in (k, v))

    scores = store(store(q @ k.mT) * scale)
    if bias is not None:
        scores = store(scores + np.asarray(bias).astype(wide))
    if soft_cap is not None:
        scores = store(soft_cap * np.tanh(scores / soft_cap))
    logits = np.where(visible(positions, kv_len, **masks), scores, -np.inf)
    sink = np.full(heads, -np.inf) if sinks is None else np.asarray(sinks)
    weights, sink_weight = _softmax(logits, sink.astype(wide)[:, None, None])
    weights = store(weights)
    gain = np.ones((), wide)
    if dropout_rate and dropout_key is not None:
        seeds: Any = np.asarray(dropout.draw_seeds(dropout_key, batch, heads))
        kept = dropout.keep(seeds, positions, np.arange(kv_len), dropout_rate)  # type: ignore[arg-type]
        gain = np.where(kept, 1 / (1 - dropout_rate), 0).astype(wide)
    dropped = store(weights * gain)

    d_weights = store(d_out @ v.mT) * gain
    delta = (weights * d_weights).sum(-1, keepdims=True)
    d_scores = store(weights * (d_weights - delta))
    if soft_cap is not None:
        d_scores = store(d_scores * (1 - np.square(scores / soft_cap)))

    def over_groups(x: np.ndarray) -> np.ndarray:
        return x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2)

    by_head = {
        "out": dropped @ v,
        "q": d_scores @ k * scale,
        "k": over_groups(d_scores.mT @ q * scale),
        "v": over_groups(dropped.mT @ d_out),
    }
    results = {name: store(x).swapaxes(1, 2) for name, x in by_head.items()}
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        repeated = tuple(axis for axis, n in enumerate(shape) if n == 1)
        results["bias"] = store(d_scores.sum(repeated).reshape(bias.shape))
    if sinks is not None:
        results["sinks"] = store(-(store(sink_weight) * delta).sum((0, 2, 3)))
    return results


def visible(
    positions: np.ndarray,
    kv_len: int,
    *,
    causal: bool = False,
    causal_offset: Any = None,
    window: int | None = None,
    bidirectional_window: int | None = None,
    segment_ids: Any = None,
    mask: Any = None,
) -> np.ndarray:
    """Booleans that broadcast to [batch, heads, positions, kv_len]."""
    i, j = positions[:, None], np.arange(kv_len)
    allowed = np.ones((1, 1, len(positions), kv_len), bool)
    if causal:
        offset = 0 if causal_offset is None else np.asarray(causal_offset).reshape(-1, 1, 1, 1)
        allowed = allowed & (j <= i + offset)
    if window is not None:
        allowed = allowed & (i - window < j) & (j <= i)
    if bidirectional_window is not None:
        allowed = allowed & (abs(i - j) <= bidirectional_window)
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        q_ids, kv_ids = (np.atleast_2d(np.asarray(ids)) for ids in pair)
        allowed = allowed & (q_ids[:, None, :, None] == kv_ids[:, None, None, :])
    return allowed if mask is None else allowed & np.asarray(mask)


def _softmax(logits: np.ndarray, sink: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of the keys and of the sink. All zero in a row that has neither."""
    peak = np.maximum(logits.max(-1, keepdims=True), sink)
    peak = np.where(np.isneginf(peak), 0, peak)
    weights, sink_weight = np.exp(logits - peak), np.exp(sink - peak)
    total = weights.sum(-1, keepdims=True) + sink_weight
    total = np.where(total == 0, 1, total)
    return weights / total, sink_weight / total

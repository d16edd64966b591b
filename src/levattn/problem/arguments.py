"""Checks a call's arguments and puts them in the one form that backends take."""

import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from levattn import settings
from levattn.machines import detection
from levattn.problem import dropout, masks, segments, values
from levattn.problem.operands import Operands
from levattn.problem.record import Problem
from levattn.problem.segments import SegmentIds

KeyRanges = tuple[ArrayLike | None, ArrayLike | None]

_SCORE_AXES = "[batch, heads, q_len, kv_len]"


def normalise(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    causal_offset: ArrayLike | None = None,
    window: int | None = None,
    bidirectional_window: int | None = None,
    key_ranges: KeyRanges | None = None,
    segment_ids: SegmentIds | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic: bool | None = None,
    precise_gradients: bool | None = None,
    precision: PrecisionLike = None,
    return_lse: bool = False,
    share_dropout: bool = False,
) -> tuple[Problem, Operands]:
    """The arguments are those of `levattn.attention`.

    With `share_dropout`, all heads of all examples drop the same weights.
    """
    q, k, v = _qkv(q, k, v)
    batch, q_len, heads, head_size = q.shape
    _, kv_len, kv_heads, value_size = v.shape
    scores_shape = (batch, heads, q_len, kv_len)

    causal = values.flag("causal", causal)
    offset = _offset(causal_offset, causal, batch)
    window = values.count("window", window, least=1)
    bidirectional_window = values.count("bidirectional_window", bidirectional_window, least=0)
    dropout_rate = _dropout_rate(dropout_rate, dropout_key)
    q_ids = kv_ids = seeds = None
    if dropout_rate:
        seeds = dropout.draw_seeds(
            _key(dropout_key), *((1, 1) if share_dropout else (batch, heads))
        )
        seeds = jnp.broadcast_to(seeds, (batch, heads, 2))
    if segment_ids is not None:
        q_ids, kv_ids = segments.normalise(segment_ids, batch, q_len, kv_len)
    ranges = _key_ranges(key_ranges, batch, q_len)
    diagonals = jnp.zeros((1,), jnp.int32) if offset is None else offset
    span_begins, span_ends = masks.spans(
        (batch, q_len, kv_len),
        causal_offset=diagonals[:, None] if causal else None,
        window=window,
        radius=bidirectional_window,
        ranges=ranges,
    )

    operands = Operands(
        q=q,
        k=k,
        v=v,
        span_begins=span_begins,
        span_ends=span_ends,
        q_ids=q_ids,
        kv_ids=kv_ids,
        mask=None if mask is None else _mask(mask, scores_shape),
        bias=None if bias is None else _bias(bias, scores_shape),
        slopes=None
        if alibi_slopes is None
        else values.per_head("alibi_slopes", alibi_slopes, heads),
        diagonals=None if alibi_slopes is None else jnp.broadcast_to(diagonals, (batch,)),
        sinks=None if sinks is None else values.per_head("sinks", sinks, heads),
        dropout_seeds=seeds,
    )
    problem = Problem(
        batch=batch,
        q_len=q_len,
        kv_len=kv_len,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=value_size,
        dtype=q.dtype.name,
        scale=head_size**-0.5 if scale is None else values.scale(scale, q.dtype),
        causal=causal,
        window=window,
        bidirectional_window=bidirectional_window,
        shifted=offset is not None,
        ranged=any(side is not None for side in ranges),
        packed=q_ids is not None,
        has_mask=operands.mask is not None,
        mask_per_head=operands.mask is not None and operands.mask.shape[1] > 1,
        has_bias=bias is not None,
        has_alibi=alibi_slopes is not None,
        has_sinks=sinks is not None,
        soft_cap=values.soft_cap(soft_cap),
        dropout_rate=dropout_rate,
        deterministic=_deterministic(deterministic),
        precise_gradients=_as_enabled("precise_gradients", precise_gradients),
        precision=values.precision(precision, q.dtype),
        return_lse=values.flag("return_lse", return_lse),
    )
    return problem, operands


def _qkv(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    axes = ("batch", "length", "heads", "size")
    q, k, v = values.floats("q", q, axes), values.floats("k", k, axes), values.floats("v", v, axes)
    shapes = f"got q {q.shape}, k {k.shape} and v {v.shape} as [batch, length, heads, size]"
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"k and v must agree in batch, length and heads, {shapes}.")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"q and k must agree in batch and size, {shapes}.")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a multiple of k's, {shapes}.")
    return q, k.astype(q.dtype), v.astype(q.dtype)


def _dropout_rate(value: float, key: jax.Array | None) -> float:
    rate = values.number("dropout_rate", value)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and below 1, got {value!r}.")
    if rate and key is None:
        raise ValueError(
            f"dropout_rate={rate} needs a dropout_key. At inference, pass a rate of 0."
        )
    return rate


def _key(value: Any) -> jax.Array:
    dtype, shape = getattr(value, "dtype", None), getattr(value, "shape", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    raw = dtype == jnp.uint32 and value.ndim == 1
    if not (typed or raw):
        got = repr(value) if dtype is None else f"{dtype} {shape}"
        raise TypeError(f"dropout_key must be one random key, like jax.random.key(0), got {got}.")
    return value


def _as_enabled(name: str, value: bool | None) -> Any:
    return getattr(settings.current(), name) if value is None else values.flag(name, value)


def _deterministic(value: bool | None) -> bool:
    asked = _as_enabled("deterministic", value)
    return asked or detection.xla_flags_ask_for_determinism()


def _offset(value: ArrayLike | None, causal: bool, batch: int) -> jax.Array | None:
    """[batch] or [1]. None for an offset that is known to move nothing."""
    if value is None:
        return None
    if not causal:
        raise ValueError(f"causal_offset={value} moves the causal mask, so pass causal=True too.")
    if isinstance(value, int | np.integer) and value == 0:
        return None
    offset = values.positions("causal_offset", int(value) if isinstance(value, int) else value)
    if offset.shape not in ((), (1,), (batch,)):
        raise ValueError(
            f"causal_offset must be an int or an int array of shape ({batch},), "
            f"got {offset.dtype} {offset.shape}."
        )
    return jnp.atleast_1d(offset)


def _key_ranges(value: Any, batch: int, q_len: int) -> tuple[jax.Array | None, jax.Array | None]:
    def side(name: str, given: Any) -> jax.Array | None:
        if given is None:
            return None
        x = values.positions(f"The {name} of key_ranges", given)
        return _with_axes(f"The {name} of key_ranges", x, "[batch, q_len]", (batch, q_len))

    if value is None:
        return None, None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"key_ranges must be a (start, end) pair, got {reprlib.repr(value)}.")
    return side("start", value[0]), side("end", value[1])


def _mask(value: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    mask = values.array("mask", value)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"mask must be boolean, True where a query may look, got {mask.dtype}. "
            "Pass an additive mask as bias."
        )
    return _with_axes("mask", mask, _SCORE_AXES, scores_shape)


def _bias(value: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    bias = values.array("bias", value)
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must be floating point, got {bias.dtype}. Pass booleans as mask.")
    return _with_axes("bias", bias, _SCORE_AXES, scores_shape)


def _with_axes(name: str, x: jax.Array, axes: str, full: tuple[int, ...]) -> jax.Array:
    """`x` with as many axes as `full`, to which it broadcasts."""
    shape = (1,) * (len(full) - x.ndim) + x.shape
    if x.ndim > len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise ValueError(f"{name} must broadcast to {axes} = {full}, got {x.shape}.")
    return x.reshape(shape)

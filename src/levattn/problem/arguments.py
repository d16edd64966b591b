"""Checks a call's arguments and puts them in the one form that backends take."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from levattn import request
from levattn.machines import environment
from levattn.problem import dropout
from levattn.problem.operands import UNBOUNDED, Operands
from levattn.problem.record import Problem

SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike]

_DTYPES = ("bfloat16", "float16", "float32", "float64")


def normalise(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    causal_offset: ArrayLike | None = None,
    window: int | None = None,
    bidirectional_window: int | None = None,
    segment_ids: SegmentIds | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic: bool | None = None,
    precision: PrecisionLike = None,
) -> tuple[Problem, Operands]:
    """The arguments are those of `levattn.attention`."""
    q, k, v = _qkv(q, k, v)
    batch, q_len, heads, head_size = q.shape
    _, kv_len, kv_heads, value_size = v.shape
    scores_shape = (batch, heads, q_len, kv_len)

    causal = _flag("causal", causal)
    offset = _offset(causal_offset, causal, batch)
    window = _count("window", window, least=1)
    bidirectional_window = _count("bidirectional_window", bidirectional_window, least=0)
    dropout_rate = _dropout_rate(dropout_rate, dropout_key)
    q_ids, kv_ids = _segment_ids(segment_ids, batch, q_len, kv_len)

    operands = Operands(
        q=q,
        k=k,
        v=v,
        band=_band(batch, causal, offset, window, bidirectional_window),
        q_ids=q_ids,
        kv_ids=kv_ids,
        mask=None if mask is None else _mask(mask, scores_shape),
        bias=None if bias is None else _bias(bias, scores_shape),
        sinks=None if sinks is None else _sinks(sinks, heads),
        dropout_seeds=(
            dropout.draw_seeds(_key(dropout_key), batch, heads) if dropout_rate else None
        ),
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
        scale=head_size**-0.5 if scale is None else _number("scale", scale),
        causal=causal,
        window=window,
        bidirectional_window=bidirectional_window,
        shifted=offset is not None,
        packed=q_ids is not None,
        has_mask=operands.mask is not None,
        mask_per_head=operands.mask is not None and operands.mask.shape[1] > 1,
        has_bias=bias is not None,
        has_sinks=sinks is not None,
        soft_cap=_soft_cap(soft_cap),
        dropout_rate=dropout_rate,
        deterministic=_deterministic(deterministic),
        precision=_precision(precision, q.dtype),
    )
    return problem, operands


def _qkv(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.ndim != 4 or x.size == 0:
            raise ValueError(
                f"{name} must be [batch, length, heads, size] with no size of 0, got {x.shape}."
            )
        if x.dtype.name not in _DTYPES:
            raise TypeError(f"{name} is {x.dtype}. Cast it to one of: {', '.join(_DTYPES)}.")
    shapes = f"got q {q.shape}, k {k.shape} and v {v.shape} as [batch, length, heads, size]"
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(f"k and v must agree in batch, length and heads, {shapes}.")
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"q and k must agree in batch and size, {shapes}.")
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"q's heads must be a multiple of k's, {shapes}.")
    return q, k.astype(q.dtype), v.astype(q.dtype)


def _static(name: str, value: Any) -> Any:
    """A Python scalar in place of a NumPy or JAX one, which would not hash or lower."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} must be known at trace time, got a traced {value.dtype} value. "
            "Pass a Python value, or mark the argument as static in jax.jit."
        )
    if isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0:
        return value.item()
    return value


def _flag(name: str, value: object) -> bool:
    value = _static(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def _number(name: str, value: object) -> float:
    value = _static(name, value)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return float(value)


def _count(name: str, value: object, *, least: int) -> int | None:
    if value is None:
        return None
    value = _static(name, value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an int of at least {least}, or None, got {value!r}.")
    return value


def _soft_cap(value: float | None) -> float | None:
    if value is None:
        return None
    cap = _number("soft_cap", value)
    if cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, got {value!r}.")
    return cap


def _dropout_rate(value: float, key: jax.Array | None) -> float:
    rate = _number("dropout_rate", value)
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


def _precision(value: PrecisionLike, dtype: np.dtype) -> PrecisionLike:
    if isinstance(value, str) and value not in jax.lax.DotAlgorithmPreset.__members__:
        try:
            jax.lax.Precision(value)
        except ValueError:
            raise ValueError(
                f'precision must be "default", "high" or "highest", or None, got {value!r}.'
            ) from None
    return value if dtype.itemsize > 2 else None


def _deterministic(value: bool | None) -> bool:
    asked = request.settings().deterministic if value is None else _flag("deterministic", value)
    return asked or environment.xla_flags_ask_for_determinism()


def _offset(value: ArrayLike | None, causal: bool, batch: int) -> jax.Array | None:
    """None for an offset that is known to move nothing."""
    if value is None:
        return None
    if not causal:
        raise ValueError(f"causal_offset={value} moves the causal mask, so pass causal=True too.")
    if isinstance(value, int | np.integer):
        clipped = max(-UNBOUNDED, min(int(value), UNBOUNDED))
        return jnp.int32(clipped) if clipped else None
    offset = jnp.asarray(value)
    if not jnp.issubdtype(offset.dtype, jnp.integer) or offset.shape not in ((), (1,), (batch,)):
        raise ValueError(
            f"causal_offset must be an int or an int array of shape ({batch},), "
            f"got {offset.dtype} {offset.shape}."
        )
    limits = jnp.iinfo(offset.dtype)
    offset = jnp.clip(offset, max(limits.min, -UNBOUNDED), min(limits.max, UNBOUNDED))
    return offset.astype(jnp.int32)


def _band(
    batch: int, causal: bool, offset: jax.Array | None, window: int | None, radius: int | None
) -> jax.Array:
    low, high = -UNBOUNDED, UNBOUNDED
    if window is not None:
        low, high = max(low, 1 - window), 0
    if radius is not None:
        low, high = max(low, -radius), min(high, radius)
    if offset is None:
        return jnp.broadcast_to(jnp.array([low, 0 if causal else high], jnp.int32), (batch, 2))
    highs = jnp.broadcast_to(jnp.minimum(offset, high), (batch,))
    return jnp.stack([jnp.full_like(highs, low), highs], axis=1)


def _segment_ids(
    value: SegmentIds | None, batch: int, q_len: int, kv_len: int
) -> tuple[jax.Array, jax.Array] | tuple[None, None]:
    if value is None:
        return None, None
    if not isinstance(value, tuple):
        if q_len != kv_len:
            raise ValueError(
                f"segment_ids must be a (query, key) tuple when the lengths differ, "
                f"got one array for {q_len} queries and {kv_len} keys."
            )
        value = (value, value)
    if len(value) != 2:
        raise ValueError(f"segment_ids must be an array or a pair, got a tuple of {len(value)}.")
    q_ids, kv_ids = _ids("query", value[0], batch, q_len), _ids("key", value[1], batch, kv_len)
    if max(q_ids.dtype.itemsize, kv_ids.dtype.itemsize) > 4:
        return _ranks(q_ids, kv_ids)
    return jnp.asarray(q_ids).astype(jnp.int32), jnp.asarray(kv_ids).astype(jnp.int32)


def _ids(side: str, value: ArrayLike, batch: int, length: int) -> jax.Array | np.ndarray:
    """NumPy ids stay in NumPy, as JAX would cut 64-bit ones to 32 bits."""
    ids = value if isinstance(value, np.ndarray) else jnp.asarray(value)
    shapes = ((batch, length), (1, length), (length,))
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.shape not in shapes:
        raise ValueError(
            f"The {side} segment_ids must be ints of shape {shapes[0]}, "
            f"got {ids.dtype} {ids.shape}."
        )
    return ids.__array_namespace__().broadcast_to(ids, (batch, length))


def _ranks(
    q_ids: jax.Array | np.ndarray, kv_ids: jax.Array | np.ndarray
) -> tuple[jax.Array, jax.Array]:
    """int32 ids that are equal, and ordered, wherever the 64-bit ones are."""
    if isinstance(q_ids, np.ndarray) and isinstance(kv_ids, np.ndarray):
        joined = np.concatenate([q_ids.astype(np.int64), kv_ids.astype(np.int64)], axis=1)
        ranks = jnp.asarray(np.unique(joined, return_inverse=True)[1].reshape(joined.shape))
    else:
        rows = jnp.concatenate([q_ids, kv_ids], axis=1)
        ranks = jax.vmap(jnp.searchsorted)(jnp.sort(rows, axis=1), rows)
    ranks = ranks.astype(jnp.int32)
    return ranks[:, : q_ids.shape[1]], ranks[:, q_ids.shape[1] :]


def _mask(value: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    mask = jnp.asarray(value)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"mask must be boolean, True where a query may look, got {mask.dtype}. "
            "Pass an additive mask as bias."
        )
    return _like_scores("mask", mask, scores_shape)


def _bias(value: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    bias = jnp.asarray(value)
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must be floating point, got {bias.dtype}. Pass booleans as mask.")
    return _like_scores("bias", bias, scores_shape)


def _like_scores(name: str, x: jax.Array, scores_shape: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (4 - x.ndim) + x.shape
    if x.ndim > 4 or any(n not in (1, full) for n, full in zip(shape, scores_shape, strict=True)):
        raise ValueError(
            f"{name} must broadcast to [batch, heads, q_len, kv_len] = {scores_shape}, "
            f"got {x.shape}."
        )
    return x.reshape(shape)


def _sinks(value: ArrayLike, heads: int) -> jax.Array:
    sinks = jnp.asarray(value)
    if sinks.shape != (heads,):
        raise ValueError(f"sinks must hold one logit a query head, ({heads},), got {sinks.shape}.")
    return sinks.astype(jnp.float32)

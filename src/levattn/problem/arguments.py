"""Checks a call's arguments and puts them in the one form that backends take."""

import math
import numbers
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from levattn import settings
from levattn.machines import detection
from levattn.problem import dropout, masks, segments
from levattn.problem.operands import UNBOUNDED, Operands
from levattn.problem.record import Problem
from levattn.problem.segments import SegmentIds

KeyRanges = tuple[ArrayLike | None, ArrayLike | None]

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_SCORE_AXES = "[batch, heads, q_len, kv_len]"
_LARGEST_CAP = 2.0**64
"""It changes no logit that float32 can tell from its neighbours, and larger ones would overflow."""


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
    precision: PrecisionLike = None,
    return_lse: bool = False,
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
    q_ids = kv_ids = None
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
        slopes=None if alibi_slopes is None else _per_head("alibi_slopes", alibi_slopes, heads),
        diagonals=None if alibi_slopes is None else jnp.broadcast_to(diagonals, (batch,)),
        sinks=None if sinks is None else _per_head("sinks", sinks, heads),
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
        scale=head_size**-0.5 if scale is None else _scale(scale, q.dtype),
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
        soft_cap=_soft_cap(soft_cap),
        dropout_rate=dropout_rate,
        deterministic=_deterministic(deterministic),
        precision=_precision(precision, q.dtype),
        return_lse=_flag("return_lse", return_lse),
    )
    return problem, operands


def _array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be an array, got {reprlib.repr(value)}.") from None


def _qkv(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k, v = _array("q", q), _array("k", k), _array("v", v)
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


def _scale(value: float, dtype: np.dtype) -> float:
    scale = _number("scale", value)
    if abs(scale) > (largest := float(np.finfo(f"f{max(dtype.itemsize, 4)}").max) / 2):
        raise ValueError(f"scale must be at most {largest:.1e} for {dtype} inputs, got {value!r}.")
    return scale


def _soft_cap(value: float | None) -> float | None:
    if value is None or np.array_equal(_static("soft_cap", value), math.inf):
        return None
    cap = _number("soft_cap", value)
    if cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, got {value!r}.")
    # Any cap below the inverse makes all weights equal.
    return max(cap, 1 / _LARGEST_CAP) if cap < _LARGEST_CAP else None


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


def _precision(value: Any, dtype: np.dtype) -> PrecisionLike:
    """None stands for JAX's default, so `jax.default_matmul_precision` is looked up here."""

    def named(name: Any) -> Any:
        if isinstance(name, str) and name in jax.lax.DotAlgorithmPreset.__members__:
            return name
        try:
            jax.lax.Precision(name)
        except (TypeError, ValueError):
            raise ValueError(
                f'precision must be "default", "high" or "highest", or None, got {value!r}.'
            ) from None
        return name

    if value is None:
        value = jax.config.jax_default_matmul_precision
    if isinstance(value, tuple) and len(value) == 2:
        value = tuple(map(named, value))
    elif not isinstance(value, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset | None):
        value = named(value)
    return value if dtype.itemsize > 2 else None


def _deterministic(value: bool | None) -> bool:
    asked = settings.current().deterministic if value is None else _flag("deterministic", value)
    return asked or detection.xla_flags_ask_for_determinism()


def _positions(name: str, value: Any) -> jax.Array:
    """int32, clipped to +-UNBOUNDED before anything could wrap round."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = max(-UNBOUNDED, min(value, UNBOUNDED))
    given = segments.as_array(name, value)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise ValueError(f"{name} must be an int or an int array, got {given.dtype} {given.shape}.")
    limits = jnp.iinfo(given.dtype)
    clipped = given.clip(max(limits.min, -UNBOUNDED), min(limits.max, UNBOUNDED))
    return jnp.asarray(clipped.astype(np.int32))


def _offset(value: ArrayLike | None, causal: bool, batch: int) -> jax.Array | None:
    """[batch] or [1]. None for an offset that is known to move nothing."""
    if value is None:
        return None
    if not causal:
        raise ValueError(f"causal_offset={value} moves the causal mask, so pass causal=True too.")
    if isinstance(value, int | np.integer) and value == 0:
        return None
    offset = _positions("causal_offset", int(value) if isinstance(value, int) else value)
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
        x = _positions(f"The {name} of key_ranges", given)
        return _with_axes(f"The {name} of key_ranges", x, "[batch, q_len]", (batch, q_len))

    if value is None:
        return None, None
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"key_ranges must be a (start, end) pair, got {reprlib.repr(value)}.")
    return side("start", value[0]), side("end", value[1])


def _mask(value: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    mask = _array("mask", value)
    if mask.dtype != jnp.bool_:
        raise TypeError(
            f"mask must be boolean, True where a query may look, got {mask.dtype}. "
            "Pass an additive mask as bias."
        )
    return _with_axes("mask", mask, _SCORE_AXES, scores_shape)


def _bias(value: ArrayLike, scores_shape: tuple[int, ...]) -> jax.Array:
    bias = _array("bias", value)
    if not jnp.issubdtype(bias.dtype, jnp.floating):
        raise TypeError(f"bias must be floating point, got {bias.dtype}. Pass booleans as mask.")
    return _with_axes("bias", bias, _SCORE_AXES, scores_shape)


def _with_axes(name: str, x: jax.Array, axes: str, full: tuple[int, ...]) -> jax.Array:
    """`x` with as many axes as `full`, to which it broadcasts."""
    shape = (1,) * (len(full) - x.ndim) + x.shape
    if x.ndim > len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise ValueError(f"{name} must broadcast to {axes} = {full}, got {x.shape}.")
    return x.reshape(shape)


def _per_head(name: str, value: ArrayLike, heads: int) -> jax.Array:
    x = _array(name, value)
    if x.shape != (heads,):
        raise ValueError(f"{name} must hold one number a query head, ({heads},), got {x.shape}.")
    return x.astype(jnp.float32)

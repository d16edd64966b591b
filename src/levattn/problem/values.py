"""Checks single arguments. Each function returns the value in the form that backends take."""

import math
import numbers
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from levattn.problem import segments
from levattn.problem.operands import UNBOUNDED

_DTYPES = ("bfloat16", "float16", "float32", "float64")
_LARGEST_CAP = 2.0**64
"""It changes no logit that float32 can tell from its neighbours, and larger ones would overflow."""


def array(name: str, value: Any) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{name} must be an array, got {reprlib.repr(value)}.") from None


def floats(name: str, value: Any, axes: tuple[str, ...]) -> jax.Array:
    x = array(name, value)
    if x.ndim != len(axes) or x.size == 0:
        raise ValueError(f"{name} must be [{', '.join(axes)}] with no size of 0, got {x.shape}.")
    if x.dtype.name not in _DTYPES:
        raise TypeError(f"{name} is {x.dtype}. Cast it to one of: {', '.join(_DTYPES)}.")
    return x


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


def flag(name: str, value: object) -> bool:
    value = _static(name, value)
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return value


def number(name: str, value: object) -> float:
    value = _static(name, value)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    return float(value)


def count(name: str, value: object, *, least: int) -> int | None:
    if value is None:
        return None
    value = _static(name, value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} must be an int of at least {least}, or None, got {value!r}.")
    return value


def scale(value: float, dtype: np.dtype) -> float:
    given = number("scale", value)
    if abs(given) > (largest := float(np.finfo(f"f{max(dtype.itemsize, 4)}").max) / 2):
        raise ValueError(f"scale must be at most {largest:.1e} for {dtype} inputs, got {value!r}.")
    return given


def fold_scale(q: jax.Array, value: Any) -> tuple[jax.Array, Any]:
    """Kernels take the scale as a constant, so a traced one goes into q.

    The product is at least float32: rounding it to 16 bits would shift large logits.
    """
    if not isinstance(value, jax.core.Tracer):
        return q, value
    wide = q.dtype if q.dtype.itemsize > 2 else jnp.float32
    return q.astype(wide) * jnp.asarray(value, wide), 1.0


def soft_cap(value: float | None) -> float | None:
    if value is None or np.array_equal(_static("soft_cap", value), math.inf):
        return None
    cap = number("soft_cap", value)
    if cap <= 0:
        raise ValueError(f"soft_cap must be positive, or None for no cap, got {value!r}.")
    # Any cap below the inverse makes all weights equal.
    return max(cap, 1 / _LARGEST_CAP) if cap < _LARGEST_CAP else None


def precision(value: Any, dtype: np.dtype) -> PrecisionLike:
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


def positions(name: str, value: Any, *, clamped_later: bool = False) -> jax.Array:
    """int32, clipped to +-UNBOUNDED before anything could wrap round."""
    if isinstance(value, int) and not isinstance(value, bool):
        value = max(-UNBOUNDED, min(value, UNBOUNDED))
    given = segments.as_array(name, value)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise ValueError(f"{name} must be an int or an int array, got {given.dtype} {given.shape}.")
    if clamped_later and given.dtype == np.int32:  # spares a short call a kernel for each table
        return jnp.asarray(given)
    limits = jnp.iinfo(given.dtype)
    clipped = given.clip(max(limits.min, -UNBOUNDED), min(limits.max, UNBOUNDED))
    return jnp.asarray(clipped.astype(np.int32))


def per_head(name: str, value: ArrayLike, heads: int) -> jax.Array:
    x = array(name, value)
    if x.shape != (heads,):
        raise ValueError(f"{name} must hold one number a query head, ({heads},), got {x.shape}.")
    return x.astype(jnp.float32)

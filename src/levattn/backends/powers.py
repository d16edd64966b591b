"""Powers of two in float32, which scale a value without rounding it."""

import jax
import jax.numpy as jnp


def two_to(exponent: jax.Array) -> jax.Array:
    """Built from bits, as `exp2` is not exact. Exponents past the normal range are clipped."""
    return jax.lax.bitcast_convert_type((jnp.clip(exponent, -126, 127) + 127) << 23, jnp.float32)


def times_power(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """In two steps, since the factor itself may lie outside float32's range."""
    return x * two_to(exponent // 2) * two_to(exponent - exponent // 2)

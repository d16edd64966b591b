"""Factors whose product may be stored in 16 bits.

On an accelerator a tile's time goes on moving its scores to memory and back, so their width counts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Scaled(NamedTuple):
    """Rows that stand for `values * gains[..., None]`."""

    values: jax.Array
    gains: jax.Array | None = None

    def block(self, index: jax.Array) -> "Scaled":
        return Scaled(self.values[index], None if self.gains is None else self.gains[index])


def in_float16(x: jax.Array) -> Scaled:
    """Scales each row by a power of two, so that the dot product of any two fits float16.

    That has three more bits than bfloat16, in which stock Levanter keeps its scores.
    """
    room = (15 - (x.shape[-1] - 1).bit_length()) // 2
    _, exponents = jnp.frexp(lax.stop_gradient(jnp.abs(x).max(-1)).astype(jnp.float32))
    exponents = jnp.clip(exponents - room, -126, 126)

    def two_to(n: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type((n + 127) << 23, jnp.float32)

    values = x.astype(jnp.float32) * two_to(-exponents)[..., None]
    return Scaled(values.astype(jnp.float16), two_to(exponents))

"""Factors whose product may be stored in 16 bits.

On an accelerator a tile's time goes on moving its scores to memory and back, so their width counts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends.powers import two_to
from levattn.backends.reference.blocks import pick


class Scaled(NamedTuple):
    """Rows that stand for `values * gains[..., None]`."""

    values: jax.Array
    gains: jax.Array | None = None

    def block(self, index: jax.Array) -> "Scaled":
        return Scaled(
            pick(self.values, index), None if self.gains is None else pick(self.gains, index)
        )


def in_float16(x: jax.Array) -> Scaled:
    """Scales each row by a power of two, so that the dot product of any two fits float16.

    That has three more bits than bfloat16, in which stock Levanter keeps its scores.
    """
    room = (15 - (x.shape[-1] - 1).bit_length()) // 2
    _, exponents = jnp.frexp(lax.stop_gradient(jnp.abs(x).max(-1)).astype(jnp.float32))
    exponents = jnp.clip(exponents - room, -126, 126)
    values = x.astype(jnp.float32) * two_to(-exponents)[..., None]
    return Scaled(values.astype(jnp.float16), two_to(exponents))


def with_difference(a: jax.Array, b: jax.Array, c: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two bfloat16 arrays whose product over the last axis is a . b - c, for one c a row of a.

    The two terms may cancel, so only their difference may be rounded.
    """
    size = a.shape[-1]
    added = (0, 3 + -(size + 3) % 8)
    # XLA runs padding and selections faster than a concatenation.
    a, b = (
        jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), added], constant_values=fill)
        for x, fill in ((a, 0), (b, 1))
    )
    column = lax.broadcasted_iota(jnp.int32, a.shape, a.ndim - 1) - size
    for index in range(3):  # bfloat16 holds a third of float32's mantissa
        part = lax.reduce_precision(c, exponent_bits=8, mantissa_bits=7)
        a, c = jnp.where(column == index, -part.astype(a.dtype)[..., None], a), c - part
    return a, b

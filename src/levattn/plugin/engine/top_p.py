"""Nucleus sampling by a search for the cut. Levanter sorts the vocabulary twice a step."""

from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp

_TOLERANCE = 1e-4
"""Levanter's: a mass that comes this close to top_p has reached it."""
_BITS_A_PASS = 2
"""A pass over the logits is bound by memory, and tries three cuts in the time of one."""
_SIGN = 1 << 31


def apply(stock: Any, sampler: Any, scaled_logits: Any, top_ps: Any) -> Any:
    if top_ps is None:
        return scaled_logits
    axis = scaled_logits.axes.index(scaled_logits.resolve_axis(sampler.Vocab))
    logits = jnp.moveaxis(scaled_logits.array, axis, -1)
    top_p = jnp.clip(jnp.asarray(getattr(top_ps, "array", top_ps), jnp.float32), 0, 1)
    wanted = jnp.broadcast_to(top_p - _TOLERANCE, logits.shape[:-1])[..., None]
    kept = _nucleus(logits.astype(jnp.float32), jnp.maximum(wanted, 1e-30))
    return hax.named(jnp.moveaxis(jnp.where(kept, logits, -jnp.inf), -1, axis), scaled_logits.axes)


def _nucleus(logits: jax.Array, wanted: jax.Array) -> jax.Array:
    """The fewest tokens that have the wanted mass. Of equal ones, Levanter takes the last first."""
    top = logits.max(-1, keepdims=True)
    wanted *= jnp.exp(logits - top).sum(-1, keepdims=True)

    def mass(chosen: jax.Array) -> jax.Array:
        return jnp.where(chosen, jnp.exp(logits - top), 0).sum(-1, keepdims=True)

    rank = jnp.zeros(wanted.shape, jnp.uint32)  # of the highest cut that keeps enough
    for shift in range(32 - _BITS_A_PASS, -1, -_BITS_A_PASS):
        tries = [rank + jnp.uint32(digit << shift) for digit in range(1, 1 << _BITS_A_PASS)]
        for each, found in [(x, mass(logits >= _float_of(x))) for x in tries]:
            rank = jnp.where(found >= wanted, each, rank)
    cut = _float_of(rank)
    is_tied = logits == cut
    before = jax.lax.cumsum(is_tied.astype(jnp.int32), logits.ndim - 1, reverse=True) - 1
    has_room = mass(logits > cut) + before * jnp.exp(cut - top) < wanted
    return (logits > cut) | (is_tied & (has_room | (before == 0)))


def _float_of(rank: jax.Array) -> jax.Array:
    """The float32 that is the rank-th from the lowest."""
    bits = jnp.where(rank >= jnp.uint32(_SIGN), rank ^ jnp.uint32(_SIGN), ~rank)
    return jax.lax.bitcast_convert_type(bits, jnp.float32)

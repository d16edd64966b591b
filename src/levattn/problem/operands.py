"""The arrays of an attention call, in the one form that every backend takes."""

from typing import NamedTuple

import jax

UNBOUNDED = 1 << 30
"""A side of `Operands.band` that excludes nothing. Adding a position to it stays within int32."""


class Operands(NamedTuple):
    """Nothing here refers to a global position, so a shard's slice is a whole call of its own."""

    q: jax.Array
    """[batch, q_len, heads, head_size]"""
    k: jax.Array
    """[batch, kv_len, kv_heads, head_size], in q's dtype"""
    v: jax.Array
    """[batch, kv_len, kv_heads, value_size], in q's dtype"""
    band: jax.Array
    """int32 [batch, 2]: query i may see key j when band[b, 0] <= j - i <= band[b, 1]. It holds the
    causal mask, its offset and both kinds of window, clipped to +-UNBOUNDED."""
    q_ids: jax.Array | None = None
    """int32 [batch, q_len]"""
    kv_ids: jax.Array | None = None
    """int32 [batch, kv_len]"""
    mask: jax.Array | None = None
    """bool [batch, heads, q_len, kv_len], where any size may be 1"""
    bias: jax.Array | None = None
    """float [batch, heads, q_len, kv_len], where any size may be 1"""
    sinks: jax.Array | None = None
    """float32 [heads]"""
    dropout_seeds: jax.Array | None = None
    """uint32 [batch, heads, 2]; see `levattn.dropout`"""

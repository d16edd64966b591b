"""Which attention weights dropout keeps.

The choice is a hash of a head's two seeds and the (query, key) position. Every backend uses this
rule, so they all drop the same weights, and a backward pass recomputes the choice instead of
storing it. `csrc/cuda/attention/dropout.cuh` is the same function.
"""

import jax
import jax.numpy as jnp
import numpy as np

_QUERY_STEP = np.uint32(0x9E3779B1)
_KEY_STEP = np.uint32(0x85EBCA77)


def draw_seeds(key: jax.Array, batch: int, heads: int) -> jax.Array:
    """uint32 [batch, heads, 2]. Draw them for the global batch, and shard them with it."""
    return jax.random.bits(key, (batch, heads, 2), jnp.uint32)


def skip(seeds: jax.Array, *, queries: jax.Array | int = 0, keys: jax.Array | int = 0) -> jax.Array:
    """The seeds under which position (0, 0) gets the choice of position (queries, keys)."""
    counts = jnp.array([queries, keys], jnp.int32).astype(jnp.uint32)
    return seeds + (counts * np.array([_QUERY_STEP, _KEY_STEP]))[None, None]


def threshold(rate: float) -> int:
    """A weight is dropped when its hash is below this."""
    return min(round(rate * 2**32), 2**32 - 1)


def keep(seeds: jax.Array, queries: jax.Array, keys: jax.Array, rate: float) -> jax.Array:
    """bool [..., queries, keys] for seeds [..., 2] and two vectors of positions."""
    leading = (None,) * (seeds.ndim - 1)
    by_query = seeds[..., :1] + queries[leading].astype(jnp.uint32) * _QUERY_STEP
    by_key = seeds[..., 1:] + keys[leading].astype(jnp.uint32) * _KEY_STEP
    x = by_query[..., :, None] ^ by_key[..., None, :]
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x >= np.uint32(threshold(rate))

"""Rearranges each row's tokens, so that a document is one run even if its id comes back."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax


def take(x: jax.Array, places: jax.Array) -> jax.Array:
    """Along axis 1, for each example. A place past the end gives zeros."""
    return jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))(x, places)


def put(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    """Along axis 1, for each example. A place past the end is left out."""
    return jax.vmap(lambda row, at, own: row.at[at].set(own, mode="drop"))(x, places, values)


def positions_like(ids: jax.Array) -> jax.Array:
    return jnp.zeros_like(ids) + jnp.arange(ids.shape[1], dtype=jnp.int32)[None]


def run_starts(ids: jax.Array) -> jax.Array:
    return (ids != jnp.roll(ids, 1, 1)).at[:, 0].set(True)


def strays_among(ids: jax.Array, order: jax.Array) -> jax.Array:
    """For the tokens in `order`, which sorts them by id and position: whether the id comes back."""
    starts, ranks = run_starts(take(ids, order)), positions_like(ids)
    first = lax.cummax(jnp.where(starts, ranks, 0), 1)
    last = lax.cummin(jnp.where(jnp.roll(starts, -1, 1), ranks, ids.shape[1]), 1, reverse=True)
    return take(order, last) - take(order, first) > last - first


@dataclass(frozen=True)
class Order:
    """Where the tokens of axis 1 go, for each example. By default they stay as they are."""

    tokens: jax.Array | None = None
    """int32 [batch, places]: the position of the token in each. An empty one is past the end."""
    places: jax.Array | None = None
    """int32 [batch, length]: the reverse."""

    @staticmethod
    def by_id(ids: jax.Array, order: jax.Array, room: range) -> "Order":
        """`order` sorts the tokens by id and position, and `room` is places past the row's end.

        If the strays fit there, the other tokens stay. Sorting would move documents that begin
        where a block does, and each would then need twice the tiles.
        """
        places = ranks = positions_like(ids)
        if room:
            is_stray = strays_among(ids, order)
            counts = is_stray.cumsum(1, dtype=jnp.int32)
            apart = jnp.where(is_stray, room.start + counts - 1, order)
            places = jnp.where(counts[:, -1:] <= len(room), apart, ranks)
        length = ids.shape[1]
        empty = jnp.full_like(ids, length, shape=(len(ids), room.stop if room else length))
        return Order(put(empty, places, order), put(ranks, order, places))

    def apply(self, x: jax.Array) -> jax.Array:
        return x if self.tokens is None else take(x, self.tokens)

    def undo(self, x: jax.Array) -> jax.Array:
        return x if self.places is None else take(x, self.places)

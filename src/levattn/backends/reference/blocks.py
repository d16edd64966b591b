"""An axis cut into equal blocks."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax


@dataclass(frozen=True)
class Blocks:
    count: int
    size: int

    @staticmethod
    def of(length: int, most: int) -> "Blocks":
        count = -(-length // most)
        return Blocks(count, length if count == 1 else -(-length // (128 * count)) * 128)

    def spare(self) -> range:
        """The positions of one more block, unless that would add over a quarter."""
        end = self.count * self.size
        return range(end, end + self.size * (self.count >= 4))

    def pad(self, x: jax.Array, axis: int) -> jax.Array:
        widths = [(0, 0)] * x.ndim
        widths[axis] = (0, self.count * self.size - x.shape[axis])
        return jnp.pad(x, widths)

    def split(self, x: jax.Array, axis: int) -> jax.Array:
        """Cuts `axis` into blocks, and moves the block's index to the front."""
        x = self.pad(x, axis)
        return jnp.moveaxis(
            x.reshape(*x.shape[:axis], self.count, self.size, *x.shape[axis + 1 :]), axis, 0
        )

    def positions(self, index: jax.Array) -> jax.Array:
        return index * self.size + jnp.arange(self.size, dtype=jnp.int32)

    def indices(self) -> jax.Array:
        return jnp.arange(self.count, dtype=jnp.int32)


def pick(blocks: jax.Array, index: jax.Array) -> jax.Array:
    """`blocks[index]` for an index that is not negative, which is far quicker to trace."""
    return lax.dynamic_index_in_dim(blocks, index, keepdims=False, allow_negative_indices=False)


def add_to(blocks: jax.Array, index: jax.Array, x: jax.Array) -> jax.Array:
    """In place, where `at[].add` would be a scatter. With `pick`, XLA takes two kernels for it."""
    return lax.dynamic_update_index_in_dim(blocks, blocks[index] + x, index, 0)

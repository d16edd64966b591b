"""A call's operands cut into blocks of queries and keys, for the reference backend."""

import jax
import jax.numpy as jnp

from levattn.problem import Problem, dropout
from levattn.problem.operands import Operands


def _blocks(length: int) -> tuple[int, int]:
    """How many blocks, and their size.

    Small blocks skip more of a sparse mask; large ones keep a GPU busy between the loop's steps.
    """
    most = 512 if length > 2048 else 256 if length > 1024 else 128
    count = -(-length // most)
    return count, length if count == 1 else most


def _split(x: jax.Array, axis: int, count: int, size: int, mode: str = "constant") -> jax.Array:
    """Pads `axis` to count * size, and moves the block's index to the front."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, count * size - x.shape[axis])
    x = jnp.pad(x, widths, mode)
    return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)


@jax.custom_batching.custom_vmap
def _any(flags: jax.Array) -> jax.Array:
    """Reduces over vmap's axes too. A `cond` on a mapped flag would run both its branches."""
    return flags.any()


_any.def_vmap(lambda _count, _mapped, flags: (_any(flags), False))


class Tiling:
    """Tile (i, j) is [batch, kv_heads, group, queries of block i, keys of block j]."""

    def __init__(self, problem: Problem, operands: Operands) -> None:
        self.problem = problem
        self.wide = jnp.promote_types(problem.dtype, jnp.float32)
        self._q_blocks = _blocks(problem.q_len)
        self._k_blocks = _blocks(problem.kv_len)
        self.query_blocks = jnp.arange(self._q_blocks[0], dtype=jnp.int32)
        self.key_blocks = jnp.arange(self._k_blocks[0], dtype=jnp.int32)

        self.q = self.split_queries(operands.q)
        self.k = _split(operands.k.swapaxes(1, 2), 2, *self._k_blocks)
        self.v = _split(operands.v.swapaxes(1, 2), 2, *self._k_blocks)
        self.bias = None if operands.bias is None else self._split_dense(operands.bias)
        self.sinks = None
        if operands.sinks is not None:
            self.sinks = self._group(operands.sinks[None, :, None]).astype(self.wide)

        self._band = operands.band
        self._mask = None if operands.mask is None else self._split_dense(operands.mask)
        seeds = operands.dropout_seeds
        self._seeds = None if seeds is None else self._group(seeds)
        self._ids = None
        if operands.q_ids is not None and operands.kv_ids is not None:
            # Repeating the last id leaves the last block's range of ids as it is.
            self._ids = (
                _split(operands.q_ids, 1, *self._q_blocks, mode="edge"),
                _split(operands.kv_ids, 1, *self._k_blocks, mode="edge"),
            )

    def split_queries(self, x: jax.Array) -> jax.Array:
        """[batch, q_len, heads, size] to [blocks, batch, kv_heads, group, queries, size]."""
        return _split(self._group(x.swapaxes(1, 2)), 3, *self._q_blocks)

    def join_queries(self, x: jax.Array) -> jax.Array:
        """Undoes `split_queries`."""
        x = jnp.moveaxis(x, 0, 3).reshape(self.problem.batch, self.problem.heads, -1, x.shape[-1])
        return x[:, :, : self.problem.q_len].swapaxes(1, 2)

    def tile_of(self, dense: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """An axis that broadcasts has one block, which serves every index."""
        return dense[i % dense.shape[0], j % dense.shape[1]]

    def row_of(self, dense: jax.Array, i: jax.Array) -> jax.Array:
        """`tile_of` for every block of keys."""
        return jnp.broadcast_to(dense[i % len(dense)], (len(self.key_blocks), *dense.shape[2:]))

    def zeros(self, shape: tuple[int, ...]) -> jax.Array:
        """An accumulator. Inside `shard_map` it varies over the same mesh axes as q."""
        return jnp.zeros_like(self.q, self.wide, shape)

    def product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        """Factors in b's dtype, as tensor cores want 16 bits where they can, and a wide sum."""
        return jnp.einsum(
            spec,
            a.astype(b.dtype),
            b,
            precision=self.problem.precision,
            preferred_element_type=self.wide,
        )

    def visible(self, i: jax.Array, j: jax.Array) -> jax.Array:
        """Which of the tile's pairs the mask allows. Padding sees nothing and is never seen."""
        queries, keys = self._positions(i, j)
        ahead = keys - queries[:, None]
        allowed = (self._band[:, 0, None, None] <= ahead) & (ahead <= self._band[:, 1, None, None])
        allowed &= (queries[:, None] < self.problem.q_len) & (keys < self.problem.kv_len)
        if self._ids is not None:
            allowed &= self._ids[0][i][:, :, None] == self._ids[1][j][:, None, :]
        allowed = allowed[:, None, None]
        return allowed if self._mask is None else allowed & self.tile_of(self._mask, i, j)

    def occupied(self, i: jax.Array, j: jax.Array) -> jax.Array:
        """False only if no example has a visible pair in the tile. Far cheaper than `visible`."""
        queries, keys = self._positions(i, j)
        low, high = self._band[:, 0], self._band[:, 1]
        possible = jnp.maximum(low, keys[0] - queries[-1]) <= jnp.minimum(
            high, keys[-1] - queries[0]
        )
        if self._ids is not None:
            q_ids, kv_ids = self._ids[0][i], self._ids[1][j]
            possible &= (q_ids.min(1) <= kv_ids.max(1)) & (kv_ids.min(1) <= q_ids.max(1))
        if self._mask is not None:
            possible &= self.tile_of(self._mask, i, j).any((1, 2, 3, 4))
        return _any(possible)

    def drop(self, x: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """Zeroes the elements of the tile that dropout drops."""
        if self._seeds is None:
            return x
        kept = dropout.keep(self._seeds, *self._positions(i, j), self.problem.dropout_rate)
        return jnp.where(kept, x, 0)

    def _positions(self, i: jax.Array, j: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, columns = self._q_blocks[1], self._k_blocks[1]
        return (
            i * rows + jnp.arange(rows, dtype=jnp.int32),
            j * columns + jnp.arange(columns, dtype=jnp.int32),
        )

    def _group(self, x: jax.Array) -> jax.Array:
        """Splits axis 1, the query heads or 1, into (kv_heads, group)."""
        heads = (1, 1) if x.shape[1] == 1 else (self.problem.kv_heads, self.problem.group)
        return x.reshape(x.shape[0], *heads, *x.shape[2:])

    def _split_dense(self, x: jax.Array) -> jax.Array:
        """A mask or a bias as [query blocks, key blocks, *tile], with its sizes of 1 kept."""
        q_blocks = (1, 1) if x.shape[2] == 1 else self._q_blocks
        k_blocks = (1, 1) if x.shape[3] == 1 else self._k_blocks
        return _split(_split(self._group(x), 4, *k_blocks), 4, *q_blocks)

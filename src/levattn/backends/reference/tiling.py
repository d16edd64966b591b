"""A call's operands cut into blocks of queries and keys, and the logits of a tile."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends.orders import Order
from levattn.backends.reference.blocks import Blocks, pick
from levattn.backends.reference.factors import Scaled, in_float16
from levattn.machines.environment import Environment
from levattn.problem import Problem, dropout, masks
from levattn.problem.operands import UNBOUNDED, Operands

# In einsums: b is the batch, h the key head, g the query head within its group, q and k the
# positions in a tile, and d the head or value size.
ROWS_BY_KEYS = "bhgqd,bhkd->bhgqk"
SUM_OVER_KEYS = "bhgqk,bhkd->bhgqd"

_BUSY_TILE = 2**24
"""Scores in a tile that keep an accelerator busy for far longer than a turn of the loop takes."""
_LARGEST_TILE = 2**30


def _largest_blocks(problem: Problem, machine: Environment) -> tuple[int, int]:
    """Of queries and of keys. Small blocks skip more of a sparse mask, and fit a CPU's cache."""
    if machine.platform == "cpu":
        return (128, 128) if max(problem.q_len, problem.kv_len) <= 1024 else (256, 256)
    size, longest = 256, max(problem.q_len, problem.kv_len)
    # Larger tiles pass over the sums less often, but waste more at the mask's edges.
    least = 512 if problem.packed else 1024
    best = problem.window // 2 if problem.window else max(least, longest // 16)
    best = 0 if problem.seldom_runs else best
    while size < 2048:
        scores = problem.batch * problem.heads * size**2
        if scores >= _BUSY_TILE and (2 * size > best or 4 * scores > _LARGEST_TILE):
            break
        size *= 2
    return size, size * (size // min(size, problem.q_len))


def _by_id(
    problem: Problem, blocks: Blocks, ids: jax.Array, order: jax.Array
) -> tuple[Blocks, Order]:
    room = range(0) if problem.seldom_runs else blocks.spare()
    return Blocks(blocks.count + bool(room), blocks.size), Order.by_id(ids, order, room)


@jax.custom_batching.custom_vmap
def in_any_example(flags: jax.Array) -> jax.Array:
    """Over the first axis, and vmap's too: all mapped calls then take the same turns of a loop."""
    return flags.any(0)


in_any_example.def_vmap(lambda _count, _mapped, flags: (in_any_example(flags.any(0)), False))


class Tiling:
    """Tile (i, j) is [batch, kv_heads, group, queries of block i, keys of block j]."""

    def __init__(self, problem: Problem, machine: Environment, operands: Operands) -> None:
        self.problem, self._on_accelerator = problem, machine.platform != "cpu"
        self.wide = jnp.dtype(problem.wide_dtype)
        # Tensor cores want 16 bits where they can get them. A CPU gains nothing by that.
        self.factor = jnp.dtype(problem.dtype) if self._on_accelerator else self.wide
        lengths = problem.q_len, problem.kv_len
        self.rows, self.columns = map(Blocks.of, lengths, _largest_blocks(problem, machine))

        self._query_order = self._key_order = Order()
        self._ids, q_ids, kv_ids = None, operands.q_ids, operands.kv_ids
        spans = operands.span_begins, operands.span_ends
        by_ids = masks.by_ids(operands, unroll=self._on_accelerator)
        ends = masks.key_ends(by_ids.hulls() if problem.packed else spans)
        if q_ids is not None and kv_ids is not None and (problem.has_mask or problem.has_bias):
            spans = by_ids.hulls()
            self._ids = self.rows.split(q_ids, 1), self.columns.split(kv_ids, 1)
        elif q_ids is not None and kv_ids is not None:
            q_order = jnp.argsort(q_ids, 1, dtype=jnp.int32)
            self.rows, self._query_order = _by_id(problem, self.rows, q_ids, q_order)
            self.columns, self._key_order = _by_id(problem, self.columns, kv_ids, by_ids.order)
            spans = jax.tree.map(self._query_order.apply, by_ids.hulls(self._key_order.places))
        operands = masks.without_unseen_keys(problem, operands, ends)
        self.q = self.split_queries(operands.q)
        self.k, self.v = self.split_keys(operands.k), self.split_keys(operands.v)
        # XLA multiplies by a vector element by element, and rounds each term to the result's dtype.
        sides = problem.group * self.rows.size, self.columns.size
        self.may_round_products = self.factor.itemsize == 2 and min(sides) > 1
        # A log-sum-exp is for merging, and keeps the full precision of the scores.
        is_rough = problem.precise_gradients is False and not problem.return_lse
        narrow = self.may_round_products and is_rough
        self.scaled_q, self._scaled_k = map(in_float16 if narrow else Scaled, (self.q, self.k))
        self.bias = None if operands.bias is None else self.pad_dense(operands.bias)
        self.slopes = None if operands.slopes is None else self.per_head(operands.slopes)
        self.sinks = None if operands.sinks is None else self.per_head(operands.sinks)

        # Padding gets empty spans, so it sees nothing, and no span reaches a padded key.
        self._begins, self._ends = (self.rows.split(x, 1) for x in spans)
        self._diagonals = operands.diagonals
        self._mask = None if operands.mask is None else self.pad_dense(operands.mask)
        seeds = operands.dropout_seeds
        self._seeds = None if seeds is None else self._group(seeds)

    def split_queries(self, x: jax.Array) -> jax.Array:
        """[batch, q_len, heads, ...] to [blocks, batch, kv_heads, group, queries, ...]."""
        return self.rows.split(self._group(self._query_order.apply(x).swapaxes(1, 2)), 3)

    def join_queries(self, x: jax.Array) -> jax.Array:
        p = self.problem
        x = jnp.moveaxis(x, 0, 3).reshape(p.batch, p.heads, -1, *x.shape[5:])
        return self._query_order.undo(x.swapaxes(1, 2))[:, : p.q_len]

    def split_keys(self, x: jax.Array) -> jax.Array:
        """[batch, kv_len, kv_heads, size] to [blocks, batch, kv_heads, keys, size]."""
        return self.columns.split(self._key_order.apply(x).swapaxes(1, 2), 2)

    def join_keys(self, x: jax.Array) -> jax.Array:
        x = x.transpose(1, 0, 3, 2, 4)
        return self._key_order.undo(x.reshape(len(x), -1, *x.shape[3:]))[:, : self.problem.kv_len]

    def per_head(self, x: jax.Array) -> jax.Array:
        """[heads] to [1, kv_heads, group, 1], which broadcasts to a block's rows."""
        return self._group(x[None, :, None]).astype(self.wide)

    def pad_dense(self, x: jax.Array) -> jax.Array:
        """A mask or a bias with a tile's five axes, in whole blocks unless it broadcasts."""
        x = self._group(x)
        x = x if x.shape[3] == 1 else self.rows.pad(x, 3)
        return x if x.shape[4] == 1 else self.columns.pad(x, 4)

    def corner(self, dense: jax.Array, i: jax.Array, j: jax.Array) -> list[jax.Array]:
        """Where a tile starts in a result of `pad_dense`."""
        steps = zip((i, j), (self.rows, self.columns), dense.shape[3:], strict=True)
        return [0 * i] * 3 + [index * (blocks.size if n > 1 else 0) for index, blocks, n in steps]

    def tile_of(self, dense: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        sizes = map(min, dense.shape[3:], (self.rows.size, self.columns.size))
        return lax.dynamic_slice(dense, self.corner(dense, i, j), (*dense.shape[:3], *sizes))

    def zeros(self, shape: tuple[int, ...]) -> jax.Array:
        """An accumulator. Inside `shard_map` it varies over the same mesh axes as q."""
        return jnp.zeros_like(self.q, self.wide, shape)

    def product(self, spec: str, a: jax.Array, b: jax.Array, *, wide: bool = False) -> jax.Array:
        """The sum is always wide, and the factors too if asked."""
        a, b = (x.astype(self.wide if wide else self.factor) for x in (a, b))
        precision = self.problem.precision
        return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=self.wide)

    def sum_over_rows(self, tile: jax.Array, rows: jax.Array) -> jax.Array:
        """To sum over the group and the queries as two axes, XLA may transpose the tile."""
        tile, rows = (lax.collapse(x, 2, 4) for x in (tile, rows))
        return self.product("bhqk,bhqd->bhkd", tile, rows)

    def scores(self, q: Scaled, i: jax.Array, j: jax.Array) -> jax.Array:
        """Scaled, biased and capped, but not masked. `q` is block i, sliced once for its tiles."""
        problem = self.problem
        scores = self._scaled_dots(q, self._scaled_k.block(j))
        if self.slopes is not None:
            scores -= self.slopes[..., None] * self.distances(i, j)
        if self.bias is not None:
            scores += self.tile_of(self.bias, i, j).astype(self.wide)
        if problem.soft_cap is not None:
            scores = problem.soft_cap * jnp.tanh(scores / problem.soft_cap)
        return scores

    def through_cap(self, change: jax.Array, scores: jax.Array) -> jax.Array:
        """Multiplies by the soft cap's slope."""
        cap = self.problem.soft_cap
        return change if cap is None else change * (1 - jnp.square(scores / cap))

    def distances(self, i: jax.Array, j: jax.Array) -> jax.Array:
        """ALiBi's."""
        assert self._diagonals is not None
        queries, keys = self._positions(i, j)
        ahead = (queries + self._diagonals[:, None])[:, :, None] - keys[:, None]
        return jnp.abs(ahead)[:, None, None].astype(self.wide)

    def visible(self, i: jax.Array, j: jax.Array) -> jax.Array:
        """Which of the tile's pairs the mask allows."""
        ids = None if self._ids is None else (pick(self._ids[0], i), pick(self._ids[1], j))
        allowed = masks.visible(
            (pick(self._begins, i), pick(self._ends, i)), self.columns.positions(j), ids
        )
        if self._on_accelerator:  # or XLA may work the mask out again for each head
            allowed = lax.optimization_barrier(allowed)
        allowed = allowed[:, None, None]
        return allowed if self._mask is None else allowed & self.tile_of(self._mask, i, j)

    def occupied(self, i: jax.Array) -> jax.Array:
        """For each block of keys: False only if no example has a visible pair in that tile."""
        begins, ends = pick(self._begins, i), pick(self._ends, i)
        first = jnp.where(begins < ends, begins, UNBOUNDED).min(1, keepdims=True)
        after = jnp.where(begins < ends, ends, 0).max(1, keepdims=True)
        starts = self.columns.indices()[None] * self.columns.size
        possible = (first < starts + self.columns.size) & (starts < after)
        if self._mask is not None:
            rows = self._mask
            if rows.shape[3] > 1:
                rows = lax.dynamic_slice_in_dim(rows, i * self.rows.size, self.rows.size, 3)
            keys = rows.any((1, 2, 3))
            possible &= keys.reshape(len(keys), -1, min(keys.shape[1], self.columns.size)).any(2)
        return in_any_example(possible)

    def fold_keys[State](
        self, i: jax.Array, step: Callable[[jax.Array, State], State], start: State
    ) -> State:
        """`step(j, state)` for each occupied tile of a block of queries."""
        if self.columns.count == 1:  # a loop would keep XLA from dropping the sums
            return step(0 * i, start)
        occupied = self.occupied(i)
        blocks = jnp.argsort(~occupied, stable=True, dtype=jnp.int32)
        count = occupied.sum(dtype=jnp.int32)
        return lax.fori_loop(0 * count, count, lambda n, state: step(pick(blocks, n), state), start)

    def drop(self, x: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
        """Zeroes the elements of the tile that dropout drops."""
        if self._seeds is None:
            return x
        keep = functools.partial(dropout.keep, rate=self.problem.dropout_rate)
        return jnp.where(jax.vmap(keep)(self._seeds, *self._positions(i, j)), x, 0)

    def _positions(self, i: jax.Array, j: jax.Array) -> list[jax.Array]:
        """[batch, queries] and [batch, keys]: where the tile's lie in the call's arrays."""
        sides = (self._query_order, self.rows, i), (self._key_order, self.columns, j)
        return [
            jnp.broadcast_to(blocks.positions(n), (self.problem.batch, blocks.size))
            if order.tokens is None
            else pick(blocks.split(order.tokens, 1), n)
            for order, blocks, n in sides
        ]

    def _scaled_dots(self, rows: Scaled, keys: Scaled) -> jax.Array:
        scale = self.problem.scale
        if rows.gains is None or keys.gains is None:
            return self.product(ROWS_BY_KEYS, rows.values, keys.values) * scale
        narrow = jnp.einsum(ROWS_BY_KEYS, rows.values, keys.values).astype(self.wide)
        return narrow * keys.gains[:, :, None, None] * (rows.gains * scale)[..., None]

    def _group(self, x: jax.Array) -> jax.Array:
        """Splits axis 1, the query heads or 1, into (kv_heads, group)."""
        heads = (1, 1) if x.shape[1] == 1 else (self.problem.kv_heads, self.problem.group)
        return x.reshape(x.shape[0], *heads, *x.shape[2:])

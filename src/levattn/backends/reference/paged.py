"""Paged attention in plain JAX.

An item is a tile of one sequence's queries against a block of its keys. The real items are numbered
at run time, and each turn of a loop takes many at once. So the time follows the real tokens, and
only the keys that are needed leave the cache.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from levattn.machines.environment import Environment
from levattn.problem import PagedProblem, masks
from levattn.problem.operands import UNBOUNDED
from levattn.problem.paged import PagedOperands

HONOURS = frozenset({"window", "soft_cap", "has_sinks", "precision"})

_FEW_QUERIES = 8
"""Sequences with no more than this get a tile for each query."""
_TILE_QUERIES = 32


def attend(problem: PagedProblem, machine: Environment, operands: PagedOperands) -> jax.Array:
    p = problem
    bounds = jnp.clip(operands.cu_q_lens, 0, p.tokens)
    used = jnp.arange(p.sequences, dtype=jnp.int32) < operands.num_seqs
    queries = jnp.where(used, jnp.maximum(jnp.diff(bounds), 0), 0)
    lengths = jnp.clip(operands.kv_lens, 0, p.pages_per_sequence * p.page_size)
    # (queries in a tile, keys in a block, items in a turn). A GPU needs large turns to stay busy.
    on_cpu = machine.platform == "cpu"
    passes = [((1, 64, 8) if on_cpu else (1, 512, 64), queries <= _FEW_QUERIES)]
    if p.tokens > _FEW_QUERIES:
        passes.append(
            ((_TILE_QUERIES, 128, 2) if on_cpu else (_TILE_QUERIES, 512, 16), ~passes[0][1])
        )
    out = jnp.zeros_like(operands.q)
    for sizes, chosen in passes:
        work = _Pass(p, operands, *sizes)
        out = work.run(work.cut(bounds[:-1], jnp.where(chosen, queries, 0), lengths), out)
    return out


class _Tiles(NamedTuple):
    sequence: jax.Array
    tokens: jax.Array
    """[tiles, queries]. Past a tile's last query, the number of tokens."""
    begins: jax.Array
    """[tiles, queries]: of the keys that each query sees. Empty past the last query."""
    ends: jax.Array


class _Softmax(NamedTuple):
    """[tiles or items, queries, kv_heads, group], and the size for `weighted`."""

    peak: jax.Array
    total: jax.Array
    weighted: jax.Array


class _Pass:
    def __init__(
        self, problem: PagedProblem, operands: PagedOperands, queries: int, keys: int, items: int
    ) -> None:
        self._problem, self._operands = problem, operands
        self._queries, self._keys, self._items = queries, keys, items

    def cut(self, first_tokens: jax.Array, queries: jax.Array, lengths: jax.Array) -> _Tiles:
        p, size = self._problem, self._queries
        sequences = min(p.sequences, p.tokens // (_FEW_QUERIES + 1))
        most = p.tokens if size == 1 else p.tokens // size + sequences
        sequence, place = _locate(-(-queries // size), jnp.arange(most, dtype=jnp.int32))
        query = place[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
        real = query < queries[sequence, None]
        ends = jnp.where(real, jnp.maximum((lengths - queries)[sequence, None] + query + 1, 0), 0)
        begins = jnp.maximum(ends - min(p.window or UNBOUNDED, UNBOUNDED), 0)
        tokens = jnp.where(real, first_tokens[sequence, None] + query, p.tokens)
        return _Tiles(sequence, tokens, begins, ends)

    def run(self, tiles: _Tiles, out: jax.Array) -> jax.Array:
        """Writes the tiles' rows of `out`."""
        p, operands = self._problem, self._operands
        blocks = -(-(tiles.ends.max(1) - tiles.begins[:, 0]) // self._keys)
        rows = (*tiles.tokens.shape, p.kv_heads, p.group)
        # A sink is a first key whose value is zero. Inside `shard_map` the zeros vary as q does.
        zeros = jnp.zeros_like(operands.q, p.wide_dtype, (*rows, p.head_size))
        sinks = -jnp.inf if operands.sinks is None else operands.sinks.reshape(1, 1, *rows[2:])
        peak = jnp.maximum(zeros[..., 0] + sinks, jnp.finfo(p.wide_dtype).min)
        start = _Softmax(peak, jnp.exp(sinks - peak), zeros)

        def turn(index: jax.Array, state: _Softmax) -> _Softmax:
            items = index * self._items + jnp.arange(self._items, dtype=jnp.int32)
            return self._absorb(tiles, *_locate(blocks, items), state)

        turns = -(-blocks.sum(dtype=jnp.int32) // self._items)
        state = lax.fori_loop(0 * turns, turns, turn, start)
        found = state.weighted / jnp.where(state.total == 0, 1, state.total)[..., None]
        found = found.reshape(-1, *out.shape[1:]).astype(out.dtype)
        return out.at[tiles.tokens.reshape(-1)].set(found, mode="drop")

    def _absorb(
        self, tiles: _Tiles, tile: jax.Array, block: jax.Array, state: _Softmax
    ) -> _Softmax:
        """Items of one tile all compute its new state, so the order of their writes is moot."""
        logits, values = self._logits_and_values(jax.tree.map(lambda x: x[tile], tiles), block)
        same = tile[:, None] == tile[None, :]

        def over_tile(x: jax.Array, fill: float) -> jax.Array:
            return jnp.where(jnp.expand_dims(same, tuple(range(2, x.ndim + 1))), x[None], fill)

        old = jax.tree.map(lambda x: x[tile], state)
        peak = jnp.maximum(old.peak, over_tile(logits.max(-1), -jnp.inf).max(1))
        weights, decay = jnp.exp(logits - peak[..., None]), jnp.exp(old.peak - peak)
        weighted = self._product("nqhgk,nkhd->nqhgd", weights, values)
        new = _Softmax(
            peak,
            old.total * decay + over_tile(weights.sum(-1), 0).sum(1),
            old.weighted * decay[..., None] + over_tile(weighted, 0).sum(1),
        )
        return jax.tree.map(lambda whole, part: whole.at[tile].set(part), state, new)

    def _logits_and_values(self, own: _Tiles, block: jax.Array) -> tuple[jax.Array, jax.Array]:
        p, operands = self._problem, self._operands
        keys = (
            own.begins[:, :1]
            + block[:, None] * self._keys
            + jnp.arange(self._keys, dtype=jnp.int32)[None]
        )
        pages = operands.page_indices.at[own.sequence[:, None], keys // p.page_size].get(
            mode="clip"
        )
        slots = operands.kv_pages[jnp.clip(pages, 0, p.pages - 1), keys % p.page_size]
        # Unused slots may hold NaN, which a weight of zero would not hide.
        values = jnp.where((keys < own.ends.max(1)[:, None])[..., None, None], slots[:, :, 1::2], 0)
        q = operands.q.at[own.tokens].get(mode="clip")
        q = q.reshape(*own.tokens.shape, p.kv_heads, p.group, p.head_size)
        scores = self._product("nqhgd,nkhd->nqhgk", q, slots[:, :, 0::2]) * p.scale
        if p.soft_cap is not None:
            scores = p.soft_cap * jnp.tanh(scores / p.soft_cap)
        visible = masks.visible(
            (own.begins - keys[:, :1], own.ends - keys[:, :1]),
            jnp.arange(self._keys, dtype=jnp.int32),
            None,
        )
        return jnp.where(visible[:, :, None, None], scores, -jnp.inf), values

    def _product(self, spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        p = self._problem
        a, b = a.astype(p.product_dtype), b.astype(p.product_dtype)
        return jnp.einsum(spec, a, b, precision=p.precision, preferred_element_type=p.wide_dtype)


def _locate(counts: jax.Array, numbers: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The owner of each number, and its place there, when each owner has `counts` in turn.

    A number past them all goes to the last owner, past its count.
    """
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    owner = jnp.minimum(
        jnp.searchsorted(ends, numbers, "right", method="compare_all"), len(ends) - 1
    )
    return owner, numbers - (ends - counts)[owner]

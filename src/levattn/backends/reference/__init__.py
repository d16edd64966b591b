"""Blockwise attention in plain JAX: every feature, any dtype, any device.

Scores exist one tile at a time, in both passes, and tiles that the mask empties are skipped.
The derivative is written once, in forward mode. Its transpose is flash attention's backward pass,
so `grad`, `jvp` and higher derivatives all work.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from levattn.backends import checkpoint_names
from levattn.backends.reference.tiling import Tiling
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.operands import Operands

# In einsums: b is the batch, h the key head, g the query head within its group, q and k the
# positions in a tile, and d the head or value size.
_ROWS_BY_KEYS = "bhgqd,bhkd->bhgqk"
_SUM_OVER_KEYS = "bhgqk,bhkd->bhgqd"

_Keys = tuple[jax.Array, jax.Array, jax.Array | None]
"""A block's tangents of k, v and the bias."""


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    return []


def attend(problem: Problem, operands: Operands) -> jax.Array:
    return _attend(problem, operands)[0]


class _Softmax(NamedTuple):
    """A block of queries, part of the way through its keys."""

    peak: jax.Array
    """The largest logit so far."""
    total: jax.Array
    """The sum of exp(logit - peak)."""
    weighted: jax.Array
    """The sum of exp(logit - peak) * value."""


def _finite(peak: jax.Array) -> jax.Array:
    """A row that has seen no key would otherwise subtract -inf from -inf."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def _scores(tiles: Tiling, i: jax.Array, j: jax.Array) -> jax.Array:
    """Scaled, biased and capped, but not masked."""
    problem = tiles.problem
    scores = tiles.product(_ROWS_BY_KEYS, tiles.q[i], tiles.k[j]) * problem.scale
    if tiles.bias is not None:
        scores += tiles.tile_of(tiles.bias, i, j).astype(scores.dtype)
    if problem.soft_cap is not None:
        scores = problem.soft_cap * jnp.tanh(scores / problem.soft_cap)
    return scores


@functools.partial(jax.jit, static_argnums=0)
def _forward(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """The output, and the log-sum-exp as blocks of queries."""
    tiles = Tiling(problem, operands)
    rows = tiles.q.shape[1:-1]

    def absorb(i: jax.Array, j: jax.Array, state: _Softmax) -> _Softmax:
        logits = jnp.where(tiles.visible(i, j), _scores(tiles, i, j), -jnp.inf)
        peak = lax.stop_gradient(jnp.maximum(state.peak, logits.max(-1)))
        weights = jnp.exp(logits - _finite(peak)[..., None])
        decay = jnp.exp(state.peak - _finite(peak))
        values = tiles.product(_SUM_OVER_KEYS, tiles.drop(weights, i, j), tiles.v[j])
        return _Softmax(
            peak, state.total * decay + weights.sum(-1), state.weighted * decay[..., None] + values
        )

    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        def step(state: _Softmax, j: jax.Array) -> tuple[_Softmax, None]:
            absorb_tile = functools.partial(absorb, i, j)
            return lax.cond(tiles.occupied(i, j), absorb_tile, lambda same: same, state), None

        # A sink is a first key whose value is zero.
        sinks = tiles.zeros(rows) + (-jnp.inf if tiles.sinks is None else tiles.sinks)
        peak = lax.stop_gradient(sinks)
        start = _Softmax(
            peak, jnp.exp(sinks - _finite(peak)), tiles.zeros((*rows, problem.value_size))
        )
        state, _ = lax.scan(step, start, tiles.key_blocks)
        total = jnp.where(state.total == 0, 1, state.total)
        out = state.weighted / (total[..., None] * (1 - problem.dropout_rate))
        return out.astype(problem.dtype), _finite(state.peak) + jnp.log(total)

    out, lse = lax.map(query_block, tiles.query_blocks)
    return tiles.join_queries(out), lse


class _Change(NamedTuple):
    """The tangents of a block of queries, part of the way through its keys."""

    weighted: jax.Array
    """Of the weighted sum of values, were the softmax's denominator fixed."""
    lse: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def _tangents(
    problem: Problem, operands: Operands, moves: Operands, out: jax.Array, lse: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """How the results of `_forward` change when the operands change by `moves`."""
    tiles = Tiling(problem, operands)
    # Wide, so that the transpose sums the tiles' gradients before it rounds them.
    d = Tiling(problem, jax.tree.map(lambda x: x.astype(tiles.wide), moves))

    def tile(i: jax.Array, j: jax.Array, so_far: _Change, dq: jax.Array, keys: _Keys) -> _Change:
        dk, dv, d_bias = keys
        scores = _scores(tiles, i, j)
        weights = jnp.exp(jnp.where(tiles.visible(i, j), scores - lse[i][..., None], -jnp.inf))
        d_scores = problem.scale * (
            tiles.product(_ROWS_BY_KEYS, dq, tiles.k[j].astype(tiles.wide))
            + tiles.product(_ROWS_BY_KEYS, tiles.q[i], dk)
        )
        if d_bias is not None:
            d_scores += d_bias
        if problem.soft_cap is not None:
            d_scores *= 1 - jnp.square(scores / problem.soft_cap)
        d_weights = weights * d_scores
        weighted = tiles.product(
            _SUM_OVER_KEYS, tiles.drop(d_weights, i, j), tiles.v[j].astype(tiles.wide)
        ) + tiles.product(_SUM_OVER_KEYS, tiles.drop(weights, i, j), dv)
        return _Change(so_far.weighted + weighted, so_far.lse + d_weights.sum(-1))

    def query_block(block: tuple[jax.Array, jax.Array]) -> _Change:
        i, dq = block

        # Without the checkpoint, reverse mode would keep every tile's weights.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(so_far: _Change, block: tuple[jax.Array, _Keys]) -> tuple[_Change, None]:
            j, keys = block
            work, skip = functools.partial(tile, i, j), lambda same, *_: same
            return lax.cond(tiles.occupied(i, j), work, skip, so_far, dq, keys), None

        rows = dq.shape[:-1]
        start = _Change(tiles.zeros((*rows, problem.value_size)), tiles.zeros(rows))
        keys = (d.k, d.v, None if d.bias is None else d.row_of(d.bias, i))
        return lax.scan(step, start, (tiles.key_blocks, keys))[0]

    weighted, d_lse = lax.map(query_block, (tiles.query_blocks, d.q))
    if tiles.sinks is not None and d.sinks is not None:
        d_lse += jnp.exp(tiles.sinks - lse) * d.sinks
    d_out = weighted / (1 - problem.dropout_rate) - tiles.split_queries(out) * d_lse[..., None]
    return tiles.join_queries(d_out.astype(problem.dtype)), d_lse


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _attend(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    # The checkpoint keeps the loops whole. Otherwise a `scan` over layers hoists all that depends
    # on segment ids alone, which is every tile's mask.
    return jax.checkpoint(functools.partial(_forward, problem), prevent_cse=False)(operands)


@_attend.defjvp
def _attend_jvp(
    problem: Problem, primals: tuple[Operands], tangents: tuple[Operands]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    (operands,), (d,) = primals, tangents
    out, lse = _attend(problem, operands)
    out = checkpoint_name(out, checkpoint_names.OUTPUT)
    lse = checkpoint_name(lse, checkpoint_names.LOG_SUM_EXP)
    moves = Operands(d.q, d.k, d.v, operands.band, bias=d.bias, sinks=d.sinks)
    return (out, lse), _tangents(problem, operands, moves, out, lse)

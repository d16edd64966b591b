"""Attention in a form that JAX can differentiate in both modes and to any order.

JAX cannot transpose a loop whose length is known only at run time, so the loop here passes every
tile, and skips the empty ones with a condition. Training never takes this path.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends.contract import Saved
from levattn.backends.nested_jvp import with_jvp
from levattn.backends.reference import passes
from levattn.backends.reference.blocks import pick
from levattn.backends.reference.tiling import ROWS_BY_KEYS, SUM_OVER_KEYS, Tiling
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Operands
from levattn.problem.result import Result


def attend(problem: Problem, machine: Environment, operands: Operands) -> Result:
    return _forward(problem, machine, operands).result


def _forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    def rule(primals: Any, moves: Any) -> tuple[Saved, Saved]:
        saved = _forward(problem, machine, *primals)
        return saved, _tangents(problem, machine, primals[0], moves[0], saved)

    return with_jvp(functools.partial(passes.forward, problem, machine), rule)(operands)


class _Change(NamedTuple):
    """The tangents of a block of queries, part of the way through its keys."""

    weighted: jax.Array
    """Of the weighted sum of values, were the softmax's denominator fixed."""
    lse: jax.Array


def _tangents(
    problem: Problem, machine: Environment, operands: Operands, moves: Operands, saved: Saved
) -> Saved:
    """How the results of forward change when the operands change by `moves`."""
    tiles = Tiling(problem, machine, operands)
    stats: passes.Stats = saved.stats
    # Wide, so that the transpose sums the tiles' gradients before it rounds them.
    product = functools.partial(tiles.product, wide=True)
    dq = tiles.split_queries(moves.q.astype(tiles.wide))
    dk, dv = (tiles.split_keys(x.astype(tiles.wide)) for x in (moves.k, moves.v))
    d_bias = None if moves.bias is None else tiles.pad_dense(moves.bias.astype(tiles.wide))

    def tile(
        i: jax.Array, j: jax.Array, so_far: _Change, dq: jax.Array, dk: jax.Array, dv: jax.Array
    ) -> _Change:
        scores = tiles.scores(tiles.scaled_q.block(i), i, j)
        weights = stats.block(i).weights(jnp.where(tiles.visible(i, j), scores, -jnp.inf))
        d_scores = problem.scale * (
            product(ROWS_BY_KEYS, dq, pick(tiles.k, j))
            + product(ROWS_BY_KEYS, pick(tiles.q, i), dk)
        )
        if moves.slopes is not None:
            d_scores -= tiles.per_head(moves.slopes)[..., None] * tiles.distances(i, j)
        if d_bias is not None:
            d_scores += tiles.tile_of(d_bias, i, j)
        d_weights = weights * tiles.through_cap(d_scores, scores)
        weighted = product(SUM_OVER_KEYS, tiles.drop(d_weights, i, j), pick(tiles.v, j))
        weighted += product(SUM_OVER_KEYS, tiles.drop(weights, i, j), dv)
        return _Change(so_far.weighted + weighted, so_far.lse + d_weights.sum(-1))

    def query_block(block: tuple[jax.Array, jax.Array]) -> _Change:
        i, dq = block

        # Without the checkpoint, reverse mode would keep every tile's weights.
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def step(so_far: _Change, block: tuple[jax.Array, ...]) -> tuple[_Change, None]:
            j, occupied, dk, dv = block
            work, skip = functools.partial(tile, i, j), lambda same, *_: same
            return lax.cond(occupied, work, skip, so_far, dq, dk, dv), None

        rows = dq.shape[:-1]
        start = _Change(tiles.zeros((*rows, problem.value_size)), tiles.zeros(rows))
        return lax.scan(step, start, (tiles.columns.indices(), tiles.occupied(i), dk, dv))[0]

    weighted, d_lse = lax.map(query_block, (tiles.rows.indices(), dq))
    if tiles.sinks is not None and moves.sinks is not None:
        d_lse += stats.sink_weights(tiles.sinks) * tiles.per_head(moves.sinks)[None]
    out = tiles.split_queries(saved.result.out).astype(tiles.wide)
    d_out = weighted / (1 - problem.dropout_rate) - out * d_lse[..., None]
    change = Result(
        tiles.join_queries(d_out.astype(problem.dtype)),
        tiles.join_queries(d_lse).astype(jnp.float32) if problem.return_lse else None,
    )
    return Saved(change, jax.tree.map(jnp.zeros_like, stats)._replace(log_total=d_lse))

"""Blockwise attention in plain JAX: every feature, any dtype, any device.

Scores exist one tile at a time, in both passes, and tiles that the mask empties are skipped.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from levattn import checkpoint_names
from levattn.backends.tiling import Tiling
from levattn.environment import Environment
from levattn.objection import Objection
from levattn.operands import Operands
from levattn.problem import Problem

# In einsums: b is the batch, h the key head, g the query head within its group, q and k the
# positions in a tile, and d the head or value size.
_ROWS_BY_KEYS = "bhgqd,bhkd->bhgqk"
_SUM_OVER_KEYS = "bhgqk,bhkd->bhgqd"
_SUM_OVER_QUERIES = "bhgqk,bhgqd->bhkd"


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    return []


def attend(problem: Problem, operands: Operands) -> jax.Array:
    return _attend(problem, operands)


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


class _Gradients(NamedTuple):
    """Those that every block of queries adds to, for one tile or stacked over the key blocks."""

    k: jax.Array
    v: jax.Array
    bias: jax.Array | None


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    problem: Problem, residuals: tuple[Operands, jax.Array, jax.Array], d_out: jax.Array
) -> tuple[Operands]:
    operands, out, lse = residuals
    tiles = Tiling(problem, operands)
    d_out = tiles.split_queries(d_out)
    delta = (d_out.astype(tiles.wide) * tiles.split_queries(out).astype(tiles.wide)).sum(-1)
    boost = 1 / (1 - problem.dropout_rate)

    def tile(i: jax.Array, j: jax.Array, dq: jax.Array) -> tuple[jax.Array, _Gradients]:
        scores = _scores(tiles, i, j)
        weights = jnp.exp(jnp.where(tiles.visible(i, j), scores - lse[i][..., None], -jnp.inf))
        d_weights = tiles.drop(tiles.product(_ROWS_BY_KEYS, d_out[i], tiles.v[j]), i, j) * boost
        d_scores = weights * (d_weights - delta[i][..., None])
        if problem.soft_cap is not None:
            d_scores *= 1 - jnp.square(scores / problem.soft_cap)
        return dq + tiles.product(_SUM_OVER_KEYS, d_scores, tiles.k[j]), _Gradients(
            k=tiles.product(_SUM_OVER_QUERIES, d_scores, tiles.q[i]),
            v=tiles.product(_SUM_OVER_QUERIES, tiles.drop(weights, i, j), d_out[i]),
            bias=None if tiles.bias is None else _sum_to(d_scores, tiles.bias.shape[2:]),
        )

    def skip(dq: jax.Array) -> tuple[jax.Array, _Gradients]:
        return dq, _Gradients(
            k=tiles.zeros(tiles.k.shape[1:]),
            v=tiles.zeros(tiles.v.shape[1:]),
            bias=None if tiles.bias is None else tiles.zeros(tiles.bias.shape[2:]),
        )

    def query_block(sums: _Gradients, i: jax.Array) -> tuple[_Gradients, jax.Array]:
        def step(dq: jax.Array, j: jax.Array) -> tuple[jax.Array, _Gradients]:
            return lax.cond(tiles.occupied(i, j), functools.partial(tile, i, j), skip, dq)

        dq, row = lax.scan(step, tiles.zeros(tiles.q.shape[1:]), tiles.key_blocks)
        d_bias = sums.bias
        if d_bias is not None and row.bias is not None:
            d_bias = d_bias.at[i % len(d_bias)].add(_sum_to(row.bias, d_bias.shape[1:]))
        sums = _Gradients(sums.k + row.k, sums.v + row.v, d_bias)
        return sums, (dq * problem.scale).astype(problem.dtype)

    start = _Gradients(
        k=tiles.zeros(tiles.k.shape),
        v=tiles.zeros(tiles.v.shape),
        bias=None if tiles.bias is None else tiles.zeros(tiles.bias.shape),
    )
    sums, dq = lax.scan(query_block, start, tiles.query_blocks)

    d_bias = d_sinks = None
    if operands.bias is not None and sums.bias is not None:
        d_bias = tiles.join_dense(sums.bias, operands.bias.shape).astype(operands.bias.dtype)
    if tiles.sinks is not None:
        by_row = -jnp.exp(tiles.sinks - lse) * delta
        d_sinks = by_row.sum((0, 1, 4)).reshape(problem.heads).astype(jnp.float32)
    gradients = Operands(
        q=tiles.join_queries(dq),
        k=tiles.join_keys(sums.k * problem.scale).astype(problem.dtype),
        v=tiles.join_keys(sums.v * boost).astype(problem.dtype),
        band=None,  # type: ignore[arg-type]
        bias=d_bias,
        sinks=d_sinks,
    )
    return (gradients,)


def _sum_to(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The transpose of broadcasting `shape` to x's."""
    return x.sum([axis for axis, size in enumerate(shape) if size == 1], keepdims=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(problem: Problem, operands: Operands) -> jax.Array:
    return _forward(problem, operands)[0]


def _attend_and_save(
    problem: Problem, operands: Operands
) -> tuple[jax.Array, tuple[Operands, jax.Array, jax.Array]]:
    out, lse = _forward(problem, operands)
    out = checkpoint_name(out, checkpoint_names.OUTPUT)
    return out, (operands, out, checkpoint_name(lse, checkpoint_names.LOG_SUM_EXP))


_attend.defvjp(_attend_and_save, _backward)

"""One device's part of a sharded call: the body of the `shard_map`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from levattn.problem import dropout
from levattn.problem.operands import UNBOUNDED, Operands
from levattn.sharding.cutting import Axes, Plan

Attend = Callable[[Operands], jax.Array]
"""A backend, applied to `Plan.local`."""

_QUERY_DIMENSION = {"q": 1, "q_ids": 1, "mask": 2, "bias": 2}


def serve(plan: Plan, attend: Attend, operands: Operands) -> jax.Array:
    """The output for this device's block of q."""
    k, v = (_own_keys(plan, x) for x in (operands.k, operands.v))
    operands = operands._replace(k=k, v=v)
    shards = plan.size(plan.positions)
    if shards == 1:
        return attend(vary_alike(operands))

    outputs = []
    for piece in range(plan.pieces):
        runs = [run_of(plan, shard, piece) for shard in range(shards)]
        # Run r lies on shard r // pieces, as its piece r % pieces.
        moves = [(run // plan.pieces, shard) for shard, run in enumerate(runs)]
        start = jnp.array(runs, jnp.int32)[lax.axis_index(plan.positions)] * plan.local.q_len
        call = starting_at(start, _fetch_queries(plan, operands, piece, moves))
        outputs.append(_move(attend(vary_alike(call)), plan.positions, [m[::-1] for m in moves]))
    return jnp.concatenate(outputs, axis=1)


def run_of(plan: Plan, shard: int, piece: int) -> int:
    """Which of the row's equal runs of queries a shard serves as its `piece`.

    Of 2n runs, shard s serves s and 2n - 1 - s, whose causal work adds up to the same for all.
    One is even and one odd, which makes the move of each piece a permutation of the shards.
    """
    if plan.pieces == 1 or shard % 2 == piece:
        return shard
    return 2 * plan.size(plan.positions) - 1 - shard


def starting_at(start: jax.Array | int, operands: Operands) -> Operands:
    """The call of its own for queries that were cut from position `start` of a longer row."""
    band, seeds = operands.band, operands.dropout_seeds
    moved = jnp.minimum(band + start, UNBOUNDED)
    return operands._replace(
        band=jnp.where(jnp.abs(band) == UNBOUNDED, band, moved),
        dropout_seeds=None if seeds is None else dropout.skip_queries(seeds, start),
    )


def vary_alike(operands: Operands) -> Operands:
    """Makes every operand vary over the same manual axes, as a custom call requires.

    The transpose of this cast sums the gradients of what the shards share, such as the sinks.
    """

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    union = frozenset[str]().union(*map(varying, jax.tree.leaves(operands)))

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(union - varying(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, operands)


def _own_keys(plan: Plan, x: jax.Array) -> jax.Array:
    """The whole length of the key or value heads that this device's query heads read."""
    local, sharing = plan.local, plan.heads[len(plan.kv_heads) :]
    if plan.size(sharing) > 1 and x.shape[2] > 1:
        first = lax.axis_index(sharing) * local.heads
        wanted = (first + jnp.arange(local.kv_heads) * local.group) // plan.whole.group
        x = jnp.take(x, wanted, axis=2, mode="clip")
    if plan.size(plan.kv_positions) > 1:
        x = lax.all_gather(x, plan.kv_positions, axis=1, tiled=True)
    return x


def _fetch_queries(
    plan: Plan, operands: Operands, piece: int, moves: list[tuple[int, int]]
) -> Operands:
    """Cuts `piece` out of all that has a row for each query, and moves it to its server."""
    length = plan.local.q_len
    fetched = {}
    for name, dimension in _QUERY_DIMENSION.items():
        x = getattr(operands, name)
        if x is not None and x.shape[dimension] == length * plan.pieces:
            rows = lax.slice_in_dim(x, piece * length, (piece + 1) * length, axis=dimension)
            fetched[name] = _move(rows, plan.positions, moves)
    return operands._replace(**fetched)


def _move(x: jax.Array, axes: Axes, moves: list[tuple[int, int]]) -> jax.Array:
    stays = all(source == target for source, target in moves)
    return x if stays else lax.ppermute(x, axes, moves)

"""One device's part of a sharded call: the body of the `shard_map`."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from levattn.problem import dropout
from levattn.problem.operands import DECLARATIONS, UNBOUNDED, Operands
from levattn.problem.result import Result
from levattn.sharding.cutting import Axes, Cut

Attend = Callable[[Operands], Result]
"""A backend, applied to `Cut.local`."""


def serve(cut: Cut, attend: Attend, operands: Operands) -> Result:
    """The result for this device's block of q."""
    k, v = (_own_keys(cut, x) for x in (operands.k, operands.v))
    operands = operands._replace(k=k, v=v)
    shards = cut.size(cut.positions)
    if shards == 1:
        return attend(vary_alike(operands))

    results = []
    for piece in range(cut.pieces):
        runs = [run_of(cut, shard, piece) for shard in range(shards)]
        # Run r lies on shard r // pieces, as its piece r % pieces.
        moves = [(run // cut.pieces, shard) for shard, run in enumerate(runs)]
        start = jnp.array(runs, jnp.int32)[lax.axis_index(cut.positions)] * cut.local.q_len
        call = starting_at(start, _fetch_queries(cut, operands, piece, moves))
        back = functools.partial(_move, axes=cut.positions, moves=[m[::-1] for m in moves])
        results.append(jax.tree.map(back, attend(vary_alike(call))))
    return jax.tree.map(lambda *pieces: jnp.concatenate(pieces, axis=1), *results)


def run_of(cut: Cut, shard: int, piece: int) -> int:
    """Which of the row's equal runs of queries a shard serves as its `piece`.

    Of 2n runs, shard s serves s and 2n - 1 - s, whose causal work adds up to the same for all.
    One is even and one odd, which makes the move of each piece a permutation of the shards.
    """
    if cut.pieces == 1 or shard % 2 == piece:
        return shard
    return 2 * cut.size(cut.positions) - 1 - shard


def starting_at(start: jax.Array | int, operands: Operands) -> Operands:
    """The call of its own for queries that were cut from position `start` of a longer row."""
    diagonals, seeds = operands.diagonals, operands.dropout_seeds
    return operands._replace(
        diagonals=None if diagonals is None else jnp.minimum(diagonals + start, UNBOUNDED),
        dropout_seeds=None if seeds is None else dropout.skip_queries(seeds, start),
    )


def vary_alike[Arrays](operands: Arrays) -> Arrays:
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


def _own_keys(cut: Cut, x: jax.Array) -> jax.Array:
    """The whole length of the key or value heads that this device's query heads read."""
    local, sharing = cut.local, cut.heads[len(cut.kv_heads) :]
    if cut.size(sharing) > 1 and x.shape[2] > 1:
        first = lax.axis_index(sharing) * local.heads
        wanted = (first + jnp.arange(local.kv_heads) * local.group) // cut.whole.group
        x = jnp.take(x, wanted, axis=2, mode="clip")
    if cut.size(cut.kv_positions) > 1:
        x = lax.all_gather(x, cut.kv_positions, axis=1, tiled=True)
    return x


def _fetch_queries(
    cut: Cut, operands: Operands, piece: int, moves: list[tuple[int, int]]
) -> Operands:
    """Cuts `piece` out of all that has a row for each query, and moves it to its shard."""
    length = cut.local.q_len
    fetched = {}
    for name, x in operands.present().items():
        axes = DECLARATIONS[name].axes
        if "query" in axes and x.shape[dimension := axes.index("query")] == length * cut.pieces:
            rows = lax.slice_in_dim(x, piece * length, (piece + 1) * length, axis=dimension)
            fetched[name] = _move(rows, cut.positions, moves)
    return operands._replace(**fetched)


def _move(x: jax.Array, axes: Axes, moves: list[tuple[int, int]]) -> jax.Array:
    stays = all(source == target for source, target in moves)
    return x if stays else lax.ppermute(x, axes, moves)

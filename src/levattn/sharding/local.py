"""One device's part of a sharded call: the body of the `shard_map`."""

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends.runner import Runner
from levattn.problem.operands import Operands
from levattn.problem.result import Result
from levattn.sharding.context.rounds import InRounds
from levattn.sharding.cutting import Cut


def serve(cut: Cut, runner: Runner, operands: Operands) -> Result:
    """The result for this device's block of q."""
    operands = vary_alike(operands)
    k, v = (_own_keys(cut, x) for x in (operands.k, operands.v))
    operands = operands._replace(k=k, v=v)
    if cut.strategy is None:
        return runner.attend(cut.local, operands)
    return runner.attend(cut.local, operands, InRounds(cut.strategy))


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
    """The key or value heads that this device's query heads read."""
    row, sharing = cut.row, cut.heads[len(cut.kv_heads) :]
    if cut.size(sharing) == 1 or x.shape[2] == 1:
        return x
    first = lax.axis_index(sharing) * row.heads
    wanted = (first + jnp.arange(row.kv_heads) * row.group) // cut.whole.group
    return jnp.take(x, wanted, axis=2, mode="clip")

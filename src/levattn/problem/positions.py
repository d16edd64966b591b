"""Makes a piece of a longer row into a call of its own, with the meaning that it had in the row."""

import jax
import jax.numpy as jnp

from levattn.problem import dropout
from levattn.problem.operands import UNBOUNDED, Operands


def from_query(start: jax.Array | int, operands: Operands) -> Operands:
    """For operands whose queries were cut from position `start` on."""
    diagonals, seeds = operands.diagonals, operands.dropout_seeds
    return operands._replace(
        diagonals=None if diagonals is None else jnp.minimum(diagonals + start, UNBOUNDED),
        dropout_seeds=None if seeds is None else dropout.skip(seeds, queries=start),
    )


def from_key(start: jax.Array | int, operands: Operands) -> Operands:
    """For operands whose keys were cut from position `start` on, which may be negative."""
    diagonals, seeds, keys = operands.diagonals, operands.dropout_seeds, operands.k.shape[1]
    return operands._replace(
        span_begins=jnp.clip(operands.span_begins - start, 0, keys),
        span_ends=jnp.clip(operands.span_ends - start, 0, keys),
        diagonals=None if diagonals is None else diagonals - start,
        dropout_seeds=None if seeds is None else dropout.skip(seeds, keys=start),
    )

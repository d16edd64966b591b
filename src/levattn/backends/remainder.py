"""Precise gradients: what rounding took off the output, and how backward uses it.

A score's gradient is weight * (d_out . value - delta), with delta = d_out . out. When one key has
nearly all the weight, the difference is smaller than the rounding of a 16-bit output.
"""

import jax
import jax.numpy as jnp

from levattn.problem import Problem
from levattn.problem.result import Result


def is_kept(problem: Problem) -> bool:
    return problem.wants_precision and jnp.dtype(problem.dtype).itemsize == 2


def split(out: jax.Array, dtype: str) -> tuple[jax.Array, jax.Array]:
    """A float32 output in `dtype`, and the remainder. That is bfloat16, for its range."""
    # Without the barrier, XLA may skip a rounding that is widened again.
    rounded = jax.lax.optimization_barrier(out.astype(dtype))
    return rounded, (out - rounded.astype(out.dtype)).astype(jnp.bfloat16)


def into_cotangent(cotangent: Result, part: jax.Array | None) -> Result:
    """Backward takes the lse's cotangent off delta, so a part of the output can count there."""
    if part is None:
        return cotangent
    d_out, d_lse = cotangent
    missing = (part.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    return Result(d_out, -missing if d_lse is None else d_lse - missing)

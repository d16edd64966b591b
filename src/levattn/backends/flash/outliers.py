"""Sends float32 calls whose values do not fit into float16 to the reference.

`float32.py` gives each head one scale, so an outlier would flush the other tokens to zero, those of
other documents too. That shows only in the values, so the choice is made on the device.
"""

import functools
from collections.abc import Set
from typing import Any

import jax
import jax.numpy as jnp

from levattn.backends import detour
from levattn.backends.contract import Saved
from levattn.backends.flash import passes
from levattn.backends.flash.families import Family
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result

_RANGE = 24
"""Powers of two. Scaled, the largest value is near 2^15, and float16 is precise down to 2^-14. The
rest is left for the spread within a row."""


def forward(family: Family, problem: Problem, machine: Environment, operands: Operands) -> Saved:
    usual = functools.partial(passes.forward, family, problem, machine, operands)
    if not family.narrows(problem):
        return usual()
    flags = jnp.stack([_any_row_is_lost(problem, x) for x in operands[:3]])
    return detour.forward(flags, usual, problem, machine, operands)


def backward(
    family: Family,
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    def usual(own: Saved) -> Gradients:
        return passes.backward(family, problem, machine, operands, own, cotangent, wanted)

    if not family.narrows(problem):
        return usual(saved)
    flags = [_most_rows_are_lost(problem, cotangent.out)]
    return detour.backward(flags, usual, problem, machine, operands, saved, cotangent, wanted)


def _rows(problem: Problem, x: jax.Array) -> tuple[Any, jax.Array]:
    """For each row, how many powers of two its typical element lies below the largest that shares
    its scale, and whether it holds anything. Both are [batch, length, kv_heads, group]."""
    x = x.reshape(*x.shape[:2], problem.kv_heads, -1, x.shape[3])
    exponents = (jax.lax.bitcast_convert_type(x, jnp.int32) >> 23) & 0xFF
    exponents = jnp.where(exponents == 0xFF, 0, exponents)  # unused slots may hold NaN
    counts = (exponents > 0).sum(-1, dtype=jnp.int32)
    typical = exponents.sum(-1, dtype=jnp.int32) // jnp.maximum(counts, 1)
    return exponents.max(-1).max((1, 3), keepdims=True) - typical, counts > 0


def _any_row_is_lost(problem: Problem, x: jax.Array) -> jax.Array:
    depths, is_real = _rows(problem, x)
    return (is_real & (depths > _RANGE)).any()


def _most_rows_are_lost(problem: Problem, d_out: jax.Array) -> jax.Array:
    """In training some tokens always have next to no cotangent. They add nothing to any sum."""
    depths, is_real = _rows(problem, d_out)
    lost = (is_real & (depths > _RANGE)).sum((1, 3), dtype=jnp.int32)
    return (2 * lost > is_real.sum((1, 3), dtype=jnp.int32)).any()

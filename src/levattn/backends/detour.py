"""Sends the rare inputs that a kernel cannot take to the reference. The device makes the choice."""

import dataclasses
from collections.abc import Callable, Set

import jax
import jax.numpy as jnp

from levattn.backends.contract import Saved
from levattn.backends.reference import passes as reference
from levattn.backends.reference.tiling import in_any_example
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result


def forward(
    flags: jax.Array,
    usual: Callable[[], Saved],
    problem: Problem,
    machine: Environment,
    operands: Operands,
) -> Saved:
    """Any of the flags asks for the detour. The stats gain whether it was taken."""

    def detour() -> Saved:
        blank = jax.tree.map(lambda x: jnp.zeros_like(operands.q, x.dtype, x.shape), shapes.stats)
        return Saved(reference.forward(_rare(problem), machine, operands).result, blank)

    shapes, is_taken = jax.eval_shape(usual), in_any_example(flags)
    result, stats = _either(is_taken, detour, usual, shapes)
    return Saved(result, (stats, is_taken))


def backward(
    flags: list[jax.Array],
    usual: Callable[[Saved], Gradients],
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    """It is taken if one of the flags is set, or if forward's was. None says that it has none."""
    stats, was_taken = saved.stats

    def fast() -> Gradients:
        found = usual(Saved(saved.result, stats))
        return {name: found[name] for name in wanted}

    def detour() -> Gradients:
        again = reference.forward(_rare(problem), machine, operands)
        found = reference.backward(_rare(problem), machine, operands, again, cotangent, wanted)
        return {name: found[name].astype(x.dtype) for name, x in shapes.items()}

    shapes, reasons = jax.eval_shape(fast), jnp.stack(jax.tree.leaves([was_taken, flags]))
    return _either(in_any_example(reasons), detour, fast, shapes)


def _either[T](
    is_taken: jax.Array, detour: Callable[[], T], usual: Callable[[], T], shapes: T
) -> T:
    """The results cross flat. Else XLA gives both branches the reference's layout, and the usual
    one pays for a transpose of each."""

    def flat(branch: Callable[[], T]) -> Callable[[], T]:
        return lambda: jax.tree.map(jnp.ravel, branch())

    found = jax.lax.cond(is_taken, flat(detour), flat(usual))
    return jax.tree.map(lambda x, like: x.reshape(like.shape), found, shapes)


def _rare(problem: Problem) -> Problem:
    return dataclasses.replace(problem, seldom_runs=True)

"""A chosen implementation on its machine, as a differentiable function."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from levattn import jax_private
from levattn.backends import derivatives
from levattn.backends.contract import Implementation
from levattn.backends.nested_jvp import with_jvp
from levattn.machines.environment import Environment
from levattn.problem import page_tables

_ALONE = derivatives.Passes()


@dataclass(frozen=True)
class Runner:
    """Hashable, so that jit can take it as a static argument."""

    implementation: Implementation
    machine: Environment

    @functools.partial(jax.jit, static_argnums=(0, 1, 3))
    def attend(self, problem: Any, operands: Any, passes: derivatives.Passes = _ALONE) -> Any:
        """`problem` is one step of the passes."""
        problem, operands = _with_positive_scale(problem, operands)
        own = self.implementation
        assert own.forward
        if own.backward is None:
            forward = functools.partial(own.forward, problem, self.machine)
            return page_tables.spoil(
                problem, operands, with_jvp(forward, refuse_derivative)(operands)
            )
        under_sharded_vmap = bool(jax_private.vmapped_axes()[1])
        passes = dataclasses.replace(passes, needs_output=own.needs_output(problem))
        route = derivatives.Route(own, problem, self.machine, passes, under_sharded_vmap)
        return derivatives.attend(route, operands)


def _with_positive_scale(problem: Any, operands: Any) -> tuple[Any, Any]:
    """Kernels take a row's maximum before they scale, so a sign or a zero moves into q."""
    if abs(problem.scale) < float(jnp.finfo(problem.wide_dtype).tiny):
        return dataclasses.replace(problem, scale=1.0), operands._replace(q=operands.q * 0)
    if problem.scale < 0:
        return dataclasses.replace(problem, scale=-problem.scale), operands._replace(q=-operands.q)
    return problem, operands


def refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "levattn: paged attention has no derivative. Fix: compute the loss with levattn.attention "
        "on whole sequences, or pass its inputs through jax.lax.stop_gradient"
    )

"""A chosen backend on its machine, as a differentiable function."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from levattn.backends import BACKENDS, PAGED_BACKENDS, derivatives, sharded_vmap
from levattn.backends.lasting_rule import with_rule
from levattn.machines.environment import Environment
from levattn.problem import PagedProblem, Problem
from levattn.problem.operands import Operands
from levattn.problem.paged import PagedOperands
from levattn.problem.result import Result
from levattn.request import AttentionBackend

_ALONE = derivatives.Passes()


@dataclass(frozen=True)
class Runner:
    """Hashable, so that jit can take it as a static argument."""

    backend: AttentionBackend
    machine: Environment

    @functools.partial(jax.jit, static_argnums=(0, 1, 3))
    def attend(
        self, problem: Problem, operands: Operands, passes: derivatives.Passes = _ALONE
    ) -> Result:
        """`problem` is one step of the passes."""
        problem, operands = _with_positive_scale(problem, operands)
        route = derivatives.Route(
            self.backend,
            BACKENDS[self.backend],
            problem,
            self.machine,
            passes,
            bool(sharded_vmap.explicit_axes()),
        )
        return derivatives.attend(route, operands)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def attend_paged(self, problem: PagedProblem, operands: PagedOperands) -> jax.Array:
        problem, operands = _with_positive_scale(problem, operands)
        attend = functools.partial(PAGED_BACKENDS[self.backend].attend, problem, self.machine)
        return with_rule(attend, _refuse_derivative)(operands)


def _with_positive_scale(problem: Any, operands: Any) -> tuple[Any, Any]:
    """Kernels take a row's maximum before they scale, so a sign or a zero moves into q."""
    if abs(problem.scale) < float(jnp.finfo(problem.wide_dtype).tiny):
        return dataclasses.replace(problem, scale=1.0), operands._replace(q=operands.q * 0)
    if problem.scale < 0:
        return dataclasses.replace(problem, scale=-problem.scale), operands._replace(q=-operands.q)
    return problem, operands


def _refuse_derivative(*_: Any) -> Any:
    raise NotImplementedError(
        "levattn: paged attention has no derivative. Fix: compute the loss with levattn.attention "
        "on whole sequences, or pass its inputs through jax.lax.stop_gradient"
    )

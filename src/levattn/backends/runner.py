"""A chosen backend on its machine, as a differentiable function."""

import dataclasses
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from levattn.backends import BACKENDS, derivatives, sharded_vmap
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Operands
from levattn.problem.result import Result
from levattn.request import AttentionBackend


@dataclass(frozen=True)
class Runner:
    """Hashable, so that jit can take it as a static argument."""

    backend: AttentionBackend
    machine: Environment

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def attend(self, problem: Problem, operands: Operands) -> Result:
        # Kernels take a row's maximum before they scale, so a sign or a zero moves into q.
        tiny = abs(problem.scale) < float(jnp.finfo(problem.wide_dtype).tiny)
        if tiny or problem.scale < 0:
            operands = operands._replace(q=operands.q * 0 if tiny else -operands.q)
            problem = dataclasses.replace(problem, scale=1.0 if tiny else -problem.scale)
        route = derivatives.Route(
            self.backend,
            BACKENDS[self.backend],
            problem,
            self.machine,
            bool(sharded_vmap.explicit_axes()),
        )
        return derivatives.attend(route, operands)

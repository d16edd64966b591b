"""What a backend provides."""

from collections.abc import Set
from typing import Any, NamedTuple, Protocol

import jax

from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import PagedProblem, Problem
from levattn.problem.operands import Gradients, Operands
from levattn.problem.paged import PagedOperands
from levattn.problem.result import Result


class Saved(NamedTuple):
    """What forward leaves for backward. A remat policy can keep it, and spare a second forward."""

    result: Result
    stats: Any
    """A few numbers for each query, such as the log-sum-exp, in the backend's own form."""


class Candidate[Asked](Protocol):
    """What the selector needs, for either operation."""

    @property
    def HONOURS(self) -> Set[str]:
        """Features of the problem. The selector objects to any other that is set."""

    def objections(self, problem: Asked, machine: Environment) -> list[Objection]:
        """Every other reason against the call, forward or backward. Pure."""

    def notes(self, problem: Asked, machine: Environment) -> list[str]:
        """What a user should know of how it serves the call. Pure."""


class Backend(Candidate[Problem], Protocol):
    def forward(self, problem: Problem, machine: Environment, operands: Operands) -> Saved:
        """For one device's share of a call that met no objection. The scale is positive."""

    def backward(
        self,
        problem: Problem,
        machine: Environment,
        operands: Operands,
        saved: Saved,
        cotangent: Result,
        wanted: Set[str],
    ) -> Gradients:
        """At least the `wanted` gradients, which the caller rounds to the operands' dtypes.

        The cotangent of the lse may be None.
        """


class PagedBackend(Candidate[PagedProblem], Protocol):
    def attend(
        self, problem: PagedProblem, machine: Environment, operands: PagedOperands
    ) -> jax.Array:
        """[tokens, heads, size] in q's dtype, with equal bits on repeats. The scale is positive."""

"""The record of something that can serve a call."""

import enum
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.result import Result
from levattn.request import AttentionBackend


class Saved(NamedTuple):
    """What forward leaves for backward. A remat policy can keep it, and spare a second forward."""

    result: Result
    stats: Any
    """A few numbers for each query, such as the log-sum-exp, in the backend's own form."""


class Loan(NamedTuple):
    """How to try a kernel of Levanter's."""

    problem: Problem
    """The whole call, which Levanter cuts over a mesh in its own way."""
    attend: Callable[..., Any]
    """(problem, the keywords of `levattn.attention`) to the output."""


class Tier(enum.IntEnum):
    """How fast an implementation is expected to be. `auto` tries the lowest first."""

    NATIVE = enum.auto()
    """A fused kernel that was written for this kind of device."""
    PORTABLE = enum.auto()
    """Any other fused kernel."""
    BORROWED = enum.auto()
    """Levanter's portable kernel, which ours beat where we have timed it."""
    UNFUSED = enum.auto()
    LAST_RESORT = enum.auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class Implementation:
    """A family of kernels, a route to cuDNN, the reference, or a kernel of Levanter's.

    All but the two passes are pure functions of the problem and the machine.
    """

    name: str
    backend: AttentionBackend
    """The name by which users ask for it. One name may select several."""
    honours: Set[str]
    """Features of the problem. Any other that is set is an objection."""
    tier: Callable[[Any, Environment], Tier]
    is_offered: Callable[[Any, Environment], bool] = lambda *_: True
    """If not, it goes unmentioned, as a kernel for CPUs does on a GPU."""
    objections: Callable[[Any, Environment], list[Objection]] = lambda *_: []
    """Every other reason against the call, forward or backward."""
    notes: Callable[[Any, Environment], list[str]] = lambda *_: []
    """What a user should know of how it serves the call."""
    repair: Callable[[Environment], str] | None = None
    """How to mend its install. One that has an install is probed before its first use."""
    forward: Callable[[Any, Environment, Any], Any] | None = None
    """(problem, machine, operands), for one device's share of a call, with a positive scale.

    It gives `Saved`, or the bare output if there is no `backward`. None hands the call back.
    """
    backward: Callable[..., Any] | None = None
    """(problem, machine, operands, saved, cotangent, wanted) to at least the `wanted` gradients.

    The caller rounds them to the operands' dtypes. The cotangent of the lse may be None.
    """
    needs_output: Callable[[Any], bool] = lambda _: True
    """If not, `backward` may get None for it, with `d_out . out` taken off the lse's cotangent."""
    loan: Loan | None = None
    """Set for a fused kernel of Levanter's that `auto` may hand the call to."""

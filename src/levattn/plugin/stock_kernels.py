"""Levanter's own attention, as an implementation that is ranked with ours."""

import functools

from levattn.backends import limits
from levattn.backends.contract import Implementation, Tier
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import AnyProblem
from levattn.problem.record import FEATURES
from levattn.request import AttentionBackend


@functools.cache
def named(name: str, *, has_blackwell_kernel: bool = False, lacks: str = "") -> Implementation:
    """`has_blackwell_kernel`: it is a CuTe kernel that is installed, and takes the call."""

    def tier(_: AnyProblem, machine: Environment) -> Tier:
        return Tier.NATIVE if machine.platform == "tpu" or notes(_, machine) else Tier.LAST_RESORT

    def notes(_: AnyProblem, machine: Environment) -> list[str]:
        leads = has_blackwell_kernel and (machine.compute_capability or (0, 0)) >= limits.BLACKWELL
        return [f"runs its own {name}: we have no kernel for Blackwell"] if leads else []

    return Implementation(
        name=name,
        backend=AttentionBackend.LEVANTER,
        honours=set(FEATURES) - {"precise_gradients", lacks},
        tier=tier,
        objections=_determinism,
        notes=notes,
    )


def _determinism(problem: AnyProblem, machine: Environment) -> list[Objection]:
    """XLA's flags are Levanter's to obey, but it never sees our key."""
    asked_of_us = getattr(problem, "deterministic", False) and not machine.xla_deterministic
    if not (asked_of_us and machine.platform in ("cuda", "rocm")):
        return []
    reason = f"cannot promise a deterministic backward on {machine.device}"
    return [Objection(reason, "remove attention_deterministic")]

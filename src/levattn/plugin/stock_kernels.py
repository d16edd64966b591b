"""Levanter's own attention, as an implementation that is ranked with ours."""

import functools

from levattn.backends.contract import Implementation, Tier
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import AnyProblem
from levattn.problem.record import FEATURES
from levattn.request import AttentionBackend


@functools.cache
def named(name: str, *, lacks: str = "") -> Implementation:
    return Implementation(
        name=name,
        backend=AttentionBackend.LEVANTER,
        honours=set(FEATURES) - {"precise_gradients", lacks},
        tier=lambda _, machine: Tier.NATIVE if machine.platform == "tpu" else Tier.LAST_RESORT,
        objections=_determinism,
    )


def _determinism(problem: AnyProblem, machine: Environment) -> list[Objection]:
    """XLA's flags are Levanter's to obey, but it never sees our key."""
    asked_of_us = getattr(problem, "deterministic", False) and not machine.xla_deterministic
    if not (asked_of_us and machine.platform in ("cuda", "rocm")):
        return []
    reason = f"cannot promise a deterministic backward on {machine.device}"
    return [Objection(reason, "remove attention_deterministic")]

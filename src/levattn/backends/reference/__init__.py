"""Blockwise attention in plain JAX: every feature, any dtype, any device.

Scores exist one tile at a time, in both passes, and tiles that the mask empties are skipped.
"""

from levattn.backends.reference.passes import backward, forward
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem

__all__ = ["HONOURS", "backward", "forward", "notes", "objections"]

HONOURS = frozenset(
    {"causal", "window", "bidirectional_window", "shifted", "ranged", "packed"}
    | {"has_mask", "mask_per_head", "has_bias", "has_alibi", "has_sinks", "soft_cap"}
    | {"dropout_rate", "deterministic", "precision", "return_lse", "partial_keys"}
    | {"precise_gradients"}
)


def objections(problem: Problem, machine: Environment) -> list[Objection]:
    return []


def notes(problem: Problem, machine: Environment) -> list[str]:
    return []

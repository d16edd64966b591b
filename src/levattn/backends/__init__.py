"""The backends. Each is a module with the two functions of `Backend`."""

from typing import Protocol

import jax

from levattn.backends import cudnn, flash, reference
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.operands import Operands
from levattn.request import AttentionBackend


class Backend(Protocol):
    def objections(self, problem: Problem, environment: Environment) -> list[Objection]:
        """Every reason against the call, forward or backward. Pure."""

    def attend(self, problem: Problem, operands: Operands) -> jax.Array:
        """[batch, q_len, heads, value_size], for a call that met no objection."""


BACKENDS: dict[AttentionBackend, Backend] = {
    AttentionBackend.FLASH: flash,
    AttentionBackend.CUDNN: cudnn,
    AttentionBackend.REFERENCE: reference,
}

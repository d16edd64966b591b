"""The two steps after `arguments.normalise`: decide on a backend, then run it."""

from collections.abc import Sequence

import jax

from levattn import decision_log, environment, request
from levattn.backends import BACKENDS
from levattn.objection import Objection
from levattn.operands import Operands
from levattn.problem import Problem
from levattn.request import AttentionBackend, RequestLike
from levattn.selection import BackendUnavailableError, select


def decide(
    problem: Problem,
    backend: RequestLike | None = None,
    *,
    from_levanter: bool = False,
    objections: Sequence[Objection] = (),
) -> AttentionBackend:
    """Selects for this machine and logs the choice, or raises with every reason.

    `backend=None` means the enabled request, else auto. The keywords are those of `select`.
    """
    if backend is None:
        backend = request.settings().request or request.AUTO
    decision = select(
        problem,
        environment.current(),
        request.parse(backend),
        from_levanter=from_levanter,
        objections=objections,
    )
    if decision.backend is None:
        raise BackendUnavailableError(str(decision))
    decision_log.record(decision)
    return decision.backend


def run(backend: AttentionBackend, problem: Problem, operands: Operands) -> jax.Array:
    """[batch, q_len, heads, value_size] from one of our own backends."""
    return BACKENDS[backend].attend(problem, operands)

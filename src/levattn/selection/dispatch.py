"""The two steps after `arguments.normalise`: decide on a backend, then run it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import jax

from levattn import contexts, request
from levattn.backends import BACKENDS, first_order
from levattn.machines import environment
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.operands import Operands
from levattn.request import AttentionBackend, RequestLike
from levattn.selection import agreement, probe
from levattn.selection import log as decision_log
from levattn.selection.choice import BackendUnavailableError, Decision, select


@dataclasses.dataclass(eq=False)
class _Rehearsal:
    machine: Environment | None
    decisions: list[Decision]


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
    choose = functools.partial(
        select,
        problem,
        request=request.parse(backend),
        from_levanter=from_levanter,
        objections=objections,
    )
    if (rehearsal := contexts.rehearsal.value) is not None:
        decision = choose(rehearsal.machine) if rehearsal.machine else probed(choose)
        rehearsal.decisions.append(decision)
        return AttentionBackend.LEVANTER if objections else AttentionBackend.REFERENCE
    together = agreement.needed()
    decision = agreement.decide(choose, agreement.machines()) if together else probed(choose)
    if decision.backend is None:
        raise BackendUnavailableError(str(decision))
    if agreement.is_spokesman():
        decision_log.record(decision)
    return decision.backend


def probed(choose: Callable[[Environment], Decision]) -> Decision:
    """The decision for this machine, once the backend that it takes has passed its probe."""
    machine = environment.current()
    while True:
        decision = choose(machine)
        if decision.backend is None or (error := probe.failure(decision.backend)) is None:
            return decision
        failed = (*machine.failed_probes, (decision.backend, error))
        machine = dataclasses.replace(machine, failed_probes=failed)


@contextmanager
def rehearse(machine: Environment | None = None) -> Iterator[list[Decision]]:
    """Collects the decisions for `machine`, or this one, of the calls traced within the block.

    They are neither logged nor raised, and the trace goes on with a backend that runs anywhere.
    """
    rehearsal = _Rehearsal(machine, [])
    with contexts.rehearsal(rehearsal):
        yield rehearsal.decisions


def run(backend: AttentionBackend, problem: Problem, operands: Operands) -> jax.Array:
    """[batch, q_len, heads, value_size] from one of our own backends."""
    attend = functools.partial(BACKENDS[backend].attend, problem)
    return first_order.guard(backend, attend, operands) if backend.fused else attend(operands)

"""Decides on a backend for a real call: selects, probes, agrees with other ranks, and logs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from levattn import request, settings
from levattn.backends.runner import Runner
from levattn.machines.environment import Environment
from levattn.objection import NO_REMARKS, Objection, Remarks
from levattn.problem import AnyProblem, PagedProblem
from levattn.request import AttentionBackend, RequestLike
from levattn.selection import agreement, log, probe
from levattn.selection.choice import BackendUnavailableError, Decision, Stock, select


@dataclasses.dataclass(eq=False)
class _Rehearsal:
    machine: Environment | None
    decisions: list[Decision]


def decide(
    problem: AnyProblem,
    machine: Environment,
    backend: RequestLike | None = None,
    *,
    stock: Stock | None = None,
    objections: Sequence[Objection] = (),
    remarks: Remarks = NO_REMARKS,
) -> Runner:
    """Selects for the machine and logs the choice, or raises with every reason.

    `backend=None` means the enabled request, else auto. Only a call from Levanter has `stock`.
    """
    if backend is None:
        backend = settings.current().request or request.AUTO
    choose = functools.partial(
        select,
        problem,
        request=request.parse(backend),
        from_levanter=stock is not None,
        stock=stock,
        objections=objections,
    )
    if (rehearsal := settings.rehearsal.value) is not None:
        decision = choose(rehearsal.machine) if rehearsal.machine else probed(choose, machine)
        rehearsal.decisions.append(dataclasses.replace(decision, remarks=remarks))
        return Runner(
            AttentionBackend.LEVANTER if objections else AttentionBackend.REFERENCE, machine
        )
    together = agreement.needed() and machine == agreement.own_machine()
    decision = (
        agreement.decide(choose, agreement.machines()) if together else probed(choose, machine)
    )
    if decision.backend is None:
        raise BackendUnavailableError(str(decision))
    if not together or agreement.is_spokesman():
        log.record(dataclasses.replace(decision, remarks=remarks))
    if together:
        machine = agreement.with_common_kernels(machine, decision)
    return Runner(decision.backend, machine)


def probed(choose: Callable[[Environment], Decision], machine: Environment) -> Decision:
    """The decision for a local machine, once its backend has passed its probe."""
    known = machine
    while True:
        decision = choose(known)
        if decision.backend is None:
            return decision
        paged = isinstance(decision.problem, PagedProblem)
        if (error := probe.failure(decision.backend, machine, paged=paged)) is None:
            return decision
        failed = (*known.failed_probes, (decision.backend, error))
        known = dataclasses.replace(known, failed_probes=failed)


@contextmanager
def rehearse(machine: Environment | None = None) -> Iterator[list[Decision]]:
    """Collects the decisions for `machine`, or this one, of the calls traced within the block.

    They are neither logged nor raised, and the trace goes on with a backend that runs anywhere.
    """
    rehearsal = _Rehearsal(machine, [])
    with settings.rehearsal(rehearsal):
        yield rehearsal.decisions

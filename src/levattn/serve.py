"""The one path from a call to a kernel: cut it over the mesh, decide, and run."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
from jax.sharding import PartitionSpec

from levattn import decision_log
from levattn.backends.contract import Implementation
from levattn.backends.runner import Runner
from levattn.machines import detection
from levattn.machines.environment import Environment
from levattn.objection import Objection, Remarks
from levattn.operations import Operation
from levattn.problem import AnyProblem
from levattn.request import AUTO
from levattn.selection import agreement, probe, ranks
from levattn.selection.choice import Question, select
from levattn.selection.decision import BackendUnavailableError, Decision
from levattn.settings import Settings, dry_running
from levattn.sharding.run import run


def serve(
    operation: Operation,
    problem: AnyProblem,
    operands: Any,
    settings: Settings,
    *,
    spec: PartitionSpec | None = None,
    stock: Implementation | None = None,
    objections: Sequence[Objection] = (),
    loans: tuple[Implementation, ...] = (),
) -> Any:
    """The result of a normalised call, or else `stock` or one of `loans`, for the caller to run.

    `spec` is how the operation's anchor is sharded, where its type does not tell. `objections` name
    what the call asks for that the problem does not hold.
    """
    cut = operation.sharding.cut_for(problem, operands, spec, settings.context_strategy)
    machine = detection.holding(getattr(operands, operation.anchor))
    against = (*objections, *cut.objections)
    question = Question(cut.local, settings.request or AUTO, stock, against, loans)
    if (collector := dry_running.value) is None:
        members = ranks.of_call(operands) if ranks.are_several() else []
        if len(members) > 1:
            machines = agreement.machines_for(problem, settings, machine, members)
            decision = agreement.select_sound(question, machine, machines)
        else:
            decision = probe.select_sound(question, machine)
        if (chosen := decision.implementation) is None:
            raise BackendUnavailableError(str(decision))
        if not members or members[0] == jax.process_index():  # one rank speaks for all
            decision_log.record(dataclasses.replace(decision, remarks=cut.remarks))
    else:
        collector.note(question, machine, cut.remarks)
        chosen = stock if stock and question.objections else operation.implementations[0]
    return run(Runner(chosen, machine), cut, operands) if chosen.forward else chosen


@dataclasses.dataclass(eq=False)
class _DryRun:
    """Each is a key of its own in jit's cache, so no real call can reuse what it traced."""

    machine: Environment | None
    decisions: list[Decision]

    def note(self, question: Question, here: Environment, remarks: Remarks) -> None:
        found = (
            select(question, self.machine) if self.machine else probe.select_sound(question, here)
        )
        self.decisions.append(dataclasses.replace(found, remarks=remarks))


@contextmanager
def dry_run(machine: Environment | None = None) -> Iterator[list[Decision]]:
    """Collects the decisions for `machine`, or this one, of the calls traced within the block.

    They are neither logged nor raised, and the trace goes on with the reference. Do not run it.
    """
    with dry_running(current := _DryRun(machine, [])):
        yield current.decisions

"""Runs an implementation on a small call like the real one, before it is used."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from levattn import operations
from levattn.backends.contract import Implementation
from levattn.machines.environment import Environment
from levattn.problem import AnyProblem
from levattn.selection import timing
from levattn.selection.choice import Candidate, Question, candidates, select
from levattn.selection.decision import Decision
from levattn.trials import running

OFF_SWITCH = "LEVATTN_SKIP_PROBE"
DOCUMENT_LENGTH = 120

Failures = tuple[tuple[str, str, str], ...]


def select_sound(
    question: Question,
    machine: Environment,
    offer: Callable[[Question, Environment], list[Candidate]] = candidates,
) -> Decision:
    """The decision for a local machine, after any timing, once its choice has passed the probe."""
    offered, known = offer(question, machine), machine
    question = dataclasses.replace(question, times=timing.times_for(question, machine, offered))
    while (decision := select(question, known, offered)).implementation and (
        failed := failures(machine, [(question.problem, decision.implementation)])
    ):
        known = dataclasses.replace(known, failed_probes=known.failed_probes + failed)
        offered = offer(question, known)
    return decision


def with_all_done(machine: Environment) -> Environment:
    """The machine as other ranks must know it: with the failures on each operation's usual call."""
    usable = [
        (problem, candidate.implementation)
        for problem in (operation.trials.EVERY_FEATURE[0] for operation in operations.ALL)
        for candidate in candidates(Question(problem), machine)
        if not candidate.objections
    ]
    return dataclasses.replace(machine, failed_probes=failures(machine, usable))


def failures(machine: Environment, wanted: Iterable[tuple[AnyProblem, Implementation]]) -> Failures:
    """In the form of `Environment.failed_probes`."""
    if os.environ.get(OFF_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off"):
        return ()
    with ThreadPoolExecutor(thread_name_prefix="levattn-probe") as pool:
        runs = [
            (type(problem).__name__, each.name, pool.submit(_fault, small, each, machine))
            for problem, each in wanted
            if each.repair
            for small in operations.of(problem).trials.small(
                each.loan.problem if each.loan else problem
            )
        ]
    return tuple((kind, name, error) for kind, name, run in runs if (error := run.result()))


@functools.cache
def _fault(problem: AnyProblem, each: Implementation, machine: Environment) -> str | None:
    trial = operations.of(problem).trials.Trial(problem, DOCUMENT_LENGTH)
    return running.fault(trial, each, machine)

"""Runs a compiled implementation once on a tiny call, so that a broken install shows early."""

import dataclasses
import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import jax

from levattn import operations
from levattn.backends.contract import Implementation
from levattn.backends.runner import Runner
from levattn.machines.environment import Environment
from levattn.objection import quote
from levattn.operations import Operation
from levattn.selection.choice import Question, candidates, select
from levattn.selection.decision import Decision

OFF_SWITCH = "LEVATTN_SKIP_PROBE"
_DOCUMENT_LENGTH = 45


def select_sound(question: Question, machine: Environment) -> Decision:
    """The decision for a local machine, once its implementation has passed its probe."""
    operation, known = operations.of(question.problem), machine
    while (decision := select(question, known)).implementation and (
        failed := _failures(machine, [(operation, decision.implementation)])
    ):
        known = dataclasses.replace(known, failed_probes=known.failed_probes + failed)
    return decision


def with_all_done(machine: Environment) -> Environment:
    """The machine as other ranks must know it: they cannot ask for a probe later."""
    usable = [
        (operation, candidate.implementation)
        for operation in operations.ALL
        for candidate in candidates(Question(operation.trials.PROBED[0]), machine)
        if not candidate.objections
    ]
    return dataclasses.replace(machine, failed_probes=_failures(machine, usable))


def _failures(
    machine: Environment, wanted: Iterable[tuple[Operation, Implementation]]
) -> tuple[tuple[str, str, str], ...]:
    if os.environ.get(OFF_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off"):
        return ()
    # JAX keeps the current trace and mesh for each thread, so a new one is outside both.
    with ThreadPoolExecutor(thread_name_prefix="levattn-probe") as pool:
        runs = {
            (operation.problem_type.__name__, each.name): pool.submit(
                _error, operation, Runner(each, machine)
            )
            for operation, each in wanted
            if each.repair
        }
    return tuple((*names, error) for names, run in runs.items() if (error := run.result()))


@functools.cache
def _error(operation: Operation, runner: Runner) -> str | None:
    # This process's own: a probe must not wait for other processes.
    device = jax.local_devices(backend="cpu" if runner.machine.platform == "cpu" else None)[0]
    try:
        for trial in (operation.trials.Trial(p, _DOCUMENT_LENGTH) for p in operation.trials.PROBED):
            with jax.default_device(device):
                found = trial.deviations(
                    trial.program(functools.partial(trial.attend, runner)), False
                )
            if wrong := [f"{what} is off by {by}" for what, by in found.items() if not by.ok]:
                return wrong[0]
    except Exception as error:  # a damaged install can raise anything
        return quote(error)
    return None

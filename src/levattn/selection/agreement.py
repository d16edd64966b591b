"""Makes the processes that share a call run the same implementation, with the same settings.

Each rank reports its machine once, and its settings whenever they change. Selection is pure, so a
rank that has everyone's reports works out the common choice alone, and need not wait for the others
to trace. Each also records what it traced a call with, so the later of two that differ stops.

What only running a call can show, its probe and its timing, is taken from the first rank to finish.
"""

import dataclasses
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

import jax

from levattn import settings
from levattn.machines import detection
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import AnyProblem, Problem
from levattn.selection import probe, ranks
from levattn.selection.choice import Candidate, Question, candidates, select
from levattn.selection.decision import BackendUnavailableError, Decision
from levattn.settings import Settings

_histories: dict[str, list[str]] = defaultdict(list)
"""For each call, what this rank has traced it with, without repeats in a row."""


def announce() -> None:
    """Reports this rank, if the run has begun. It touches no device before that."""
    if ranks.are_several():
        ranks.write("settings", str(settings.current()))
        with jax.default_device(None):
            _report(detection.current())


@functools.cache
def _report(machine: Environment) -> None:
    ranks.write(f"machines/{machine.platform}", probe.with_all_done(machine).to_json())


def machines_for(
    problem: AnyProblem, asked: Settings, here: Environment, members: Sequence[int]
) -> dict[int, Environment]:
    """Those of the ranks that share a call, once none of them is known to ask for anything else."""
    own = str(settings.current())
    if isinstance(problem, Problem):  # a call's keywords and XLA's flags count too
        flags = {name: getattr(problem, name) for name in ("deterministic", "precise_gradients")}
        asked = dataclasses.replace(asked, **flags)
        problem = dataclasses.replace(problem, deterministic=False, precise_gradients=None)
    call = _digest(problem, members)
    if (history := _histories[call])[-1:] != [str(asked)]:
        history.append(str(asked))
    folder = f"calls/{call}/{len(history)}"
    ranks.write("settings", own)
    ranks.write(folder, str(asked))
    _report(here)

    def missing() -> list[int]:
        # A rank with other settings may only be behind. What it traces this call with will tell.
        current, traced = ranks.read("settings"), ranks.read(folder)
        ranks.require_equal(traced)
        reports.update(ranks.read(f"machines/{here.platform}"))
        return [
            r for r in members if r not in reports or not (r in traced or current.get(r) == own)
        ]

    reports: dict[int, str] = {}
    ranks.wait(missing, f"take the settings '{own}', or to trace {problem}")
    return {rank: _parse(reports[rank]) for rank in members}


_parse = functools.cache(Environment.from_json)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def select_sound(
    question: Question, here: Environment, machines: Mapping[int, Environment]
) -> Decision:
    """The decision of all the ranks, whose choice has passed its probe on this one."""
    me = jax.process_index()

    def with_failures(rank: int, failed: probe.Failures) -> dict[int, Environment]:
        more = machines[rank].failed_probes + failed
        return {**machines, rank: dataclasses.replace(machines[rank], failed_probes=more)}

    def find_out() -> str:
        found = probe.select_sound(
            question, here, lambda asked, own: _offers(asked, with_failures(me, own.failed_probes))
        )
        return json.dumps([me, found.environment.failed_probes, found.times])

    others = [each.name for each in (question.stock, *question.loans) if each]
    call = _digest(question.problem, question.request, question.objections, others, [*machines])
    rank, failed, times = json.loads(ranks.first_of_all(f"findings/{call}", find_out))
    question = dataclasses.replace(question, times=tuple(map(tuple, times)))
    decision = decide(question, with_failures(rank, tuple(map(tuple, failed))))
    chosen = decision.implementation
    if chosen and (own := probe.failures(here, [(question.problem, chosen)])):
        raise BackendUnavailableError(
            f"levattn: the ranks chose {chosen.name} for {question.problem}, but it failed its "
            f"probe on rank {me} ({own[0][2]}). Fix: run `levattn check` on that rank's machine, "
            "or name another backend"
        )
    return decision


def decide(question: Question, machines: Mapping[int, Environment]) -> Decision:
    """The best implementation that every rank's machine can run. Pure."""
    return select(question, machines[min(machines)], _offers(question, machines))


def _offers(question: Question, machines: Mapping[int, Environment]) -> list[Candidate]:
    """In the lowest rank's order. An objection that only some ranks have names them."""
    owners = ranks.by_value(machines)
    offers = {machine: candidates(question, machine) for machine in owners}

    def for_all(candidate: Candidate) -> Candidate:
        wanted = candidate.implementation
        absent = [Objection(f"has no {wanted.name} kernel")]
        objectors: dict[Objection, list[int]] = {}
        for machine, offered in offers.items():
            own = next((c.objections for c in offered if c.implementation is wanted), absent)
            for objection in own:
                objectors.setdefault(objection, []).extend(owners[machine])
        found = [
            Objection(f"on {ranks.name(who)}: {x.reason}", x.fix) if len(who) < len(machines) else x
            for x, who in objectors.items()
        ]
        return dataclasses.replace(candidate, objections=tuple(found))

    return [for_all(candidate) for candidate in offers[next(iter(owners))]]

"""Chooses an implementation. Pure: it touches no device, and logs and raises nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from levattn import operations
from levattn.backends import install, limits
from levattn.backends.contract import Implementation, Tier
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import AnyProblem
from levattn.request import AUTO, AttentionBackend, Request
from levattn.selection.decision import Decision, Times, is_imprecise

_MARGIN, _MARGIN_FOR_PRECISION = 1.10, 1.25
"""How many times as fast a candidate must be to pass one that the table prefers. Two timings of one
kernel can differ by nearly the first."""


@dataclass(frozen=True)
class Candidate:
    implementation: Implementation
    tier: Tier
    objections: tuple[Objection, ...]


@dataclass(frozen=True)
class Question:
    """All that the choice depends on, but for the machine."""

    problem: AnyProblem
    request: Request = AUTO
    stock: Implementation | None = None
    """What Levanter would run. Only a call that came from it has one, and can be handed back."""
    objections: Sequence[Objection] = ()
    """Against all of ours, such as an argument that the problem cannot express."""
    loans: tuple[Implementation, ...] = ()
    """Fused kernels of Levanter's, which `auto` ranks with ours."""
    times: Times = ()


def candidates(question: Question, machine: Environment) -> list[Candidate]:
    """Everything that is on offer, each with all its objections to the forward or backward pass."""
    problem, operation = question.problem, operations.of(question.problem)
    errors = {
        name: error for of, name, error in machine.failed_probes if of == type(problem).__name__
    }

    def judge(each: Implementation) -> Candidate:
        found = [
            *(() if each is question.stock else question.objections),
            *each.objections(problem, machine),
            *limits.undeclared(problem, each.honours),
        ]
        if each.repair and each.name in errors:
            found.append(install.failed_probe(each, errors[each.name], machine))
        return Candidate(each, each.tier(problem, machine), tuple(found))

    everything = (question.stock or operations.NO_LEVANTER, *operation.implementations)
    offered = [each for each in (*question.loans, *everything) if each.is_offered(problem, machine)]
    return list(map(judge, offered))


def rank(offered: Sequence[Candidate], request: Request) -> list[Candidate]:
    """Those that the request names, in its order. Under one name, the fastest come first."""
    by_speed = sorted(offered, key=lambda candidate: candidate.tier)
    named = [
        candidate
        for backend in request.backends
        for candidate in by_speed
        if backend is AttentionBackend.AUTO
        or (backend is candidate.implementation.backend and not candidate.implementation.loan)
    ]
    return list(dict.fromkeys(named))


def select(
    question: Question, machine: Environment, offered: Sequence[Candidate] | None = None
) -> Decision:
    """The best candidate that has no objection. `offered` replaces the machine's own."""
    ranked = rank(offered or candidates(question, machine), question.request)
    chosen = _fastest([c.implementation for c in ranked if not c.objections], question)
    passed_over: dict[tuple[AttentionBackend, Objection], None] = {}
    for candidate in itertools.takewhile(lambda c: c.implementation is not chosen, ranked):
        each = candidate.implementation
        slower = Objection(f"its {each.name} kernel was slower when timed on this card")
        # The families of one backend share most of their objections.
        passed_over |= {(each.backend, x): None for x in candidate.objections or [slower]}
    asked = question.problem, machine, question.request
    return Decision(
        *asked, chosen, tuple(passed_over), question.stock, question.loans, question.times
    )


def _fastest(usable: Sequence[Implementation], question: Question) -> Implementation | None:
    """The first, unless it was timed and another was clearly faster."""
    best, times = next(iter(usable), None), dict(question.times)
    for rival in usable[1:]:
        if best and best.name in times and rival.name in times:
            loses = is_imprecise(rival, question.problem) > is_imprecise(best, question.problem)
            if times[best.name] >= times[rival.name] * (
                _MARGIN_FOR_PRECISION if loses else _MARGIN
            ):
                best = rival
    return best

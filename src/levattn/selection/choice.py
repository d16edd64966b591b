"""Chooses an implementation. Pure: it touches no device, and logs and raises nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from levattn import operations
from levattn.backends import install, limits
from levattn.backends.contract import Implementation, Tier
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import AnyProblem
from levattn.request import AUTO, AttentionBackend, Request
from levattn.selection.decision import Decision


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
    return [judge(each) for each in everything if each.is_offered(machine)]


def rank(offered: Sequence[Candidate], request: Request) -> list[Candidate]:
    """Those that the request names, in its order. Under one name, the fastest come first."""
    by_speed = sorted(offered, key=lambda candidate: candidate.tier)
    named = [
        candidate
        for backend in request.backends
        for candidate in by_speed
        if backend in (AttentionBackend.AUTO, candidate.implementation.backend)
    ]
    return list(dict.fromkeys(named))


def select(
    question: Question, machine: Environment, offered: Sequence[Candidate] | None = None
) -> Decision:
    """The best candidate that has no objection. `offered` replaces the machine's own."""
    chosen = None
    passed_over: dict[tuple[AttentionBackend, Objection], None] = {}
    for candidate in rank(offered or candidates(question, machine), question.request):
        if not candidate.objections:
            chosen = candidate.implementation
            break
        # The families of one backend share most of their objections.
        backend = candidate.implementation.backend
        passed_over |= {(backend, objection): None for objection in candidate.objections}
    return Decision(
        question.problem, machine, question.request, chosen, tuple(passed_over), question.stock
    )

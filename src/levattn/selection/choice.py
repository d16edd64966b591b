"""Chooses a backend. A pure function: it touches no device, and logs and raises nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from levattn.backends import BACKENDS, install
from levattn.backends.cudnn import call as cudnn_call
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.request import AttentionBackend, Request

_BLACKWELL = (10, 0)


class BackendUnavailableError(ValueError):
    """None of the requested backends can serve the call. The message gives every reason."""


@dataclass(frozen=True)
class Decision:
    problem: Problem
    environment: Environment
    request: Request
    backend: AttentionBackend | None
    """Never AUTO. None when every candidate objects."""
    passed_over: tuple[tuple[AttentionBackend, Objection], ...]
    """Every objection of every candidate that ranks above `backend`."""

    def __str__(self) -> str:
        call = f"{self.problem} on {self.environment.device}"
        if self.backend is None:
            headline = f"levattn: attention backend {self.request} cannot serve {call}"
        else:
            headline = f"levattn: using {self.backend} for {call}"
        reasons = [f"  {backend}: {objection}" for backend, objection in self.passed_over]
        return "\n".join([headline, *reasons])


def select(
    problem: Problem,
    environment: Environment,
    request: Request,
    *,
    from_levanter: bool = False,
    objections: Sequence[Objection] = (),
) -> Decision:
    """The first candidate with no objection to the call's forward or backward pass.

    Only a call that came `from_levanter` can be handed back to it. `objections` are the caller's
    own, such as an argument that `Problem` cannot express; they count against all our backends.
    """
    passed_over: list[tuple[AttentionBackend, Objection]] = []
    for backend in _candidates(request, _ranking(problem, environment, from_levanter)):
        if backend is AttentionBackend.LEVANTER:
            found = list(_against_levanter(problem, environment, from_levanter))
        else:
            found = [
                *objections,
                *BACKENDS[backend].objections(problem, environment),
                *install.objections(backend, environment),
            ]
        if not found:
            return Decision(problem, environment, request, backend, tuple(passed_over))
        passed_over += [(backend, objection) for objection in found]
    return Decision(problem, environment, request, None, tuple(passed_over))


def _against_levanter(
    problem: Problem, environment: Environment, from_levanter: bool
) -> Iterator[Objection]:
    if not from_levanter:
        yield Objection(
            "serves only calls made by a Levanter model, got plain arrays",
            'pass backend="auto" to levattn.attention',
        )
    # XLA's flags are Levanter's to obey, but it never sees our key.
    asked_of_us = problem.deterministic and not environment.xla_deterministic
    if asked_of_us and environment.platform in ("cuda", "rocm"):
        yield Objection(
            f"cannot promise a deterministic backward on {environment.device}",
            "remove attention_deterministic, or use another backend",
        )


def _candidates(request: Request, ranking: list[AttentionBackend]) -> list[AttentionBackend]:
    candidates = []
    for backend in request.backends:
        if backend is AttentionBackend.AUTO:
            candidates += ranking
        else:
            candidates.append(backend)
    return list(dict.fromkeys(candidates))


def _ranking(
    problem: Problem, environment: Environment, from_levanter: bool
) -> list[AttentionBackend]:
    """What `auto` stands for, best first."""
    fused = [AttentionBackend.FLASH, AttentionBackend.CUDNN]
    if _cudnn_leads(problem, environment):
        fused.reverse()
    ours = [*fused, AttentionBackend.REFERENCE]
    if not from_levanter:
        return ours
    if environment.platform == "tpu":
        return [AttentionBackend.LEVANTER]  # it has a fused TPU kernel and we have none
    return [*ours, AttentionBackend.LEVANTER]  # reached only through the caller's objections


def _cudnn_leads(problem: Problem, environment: Environment) -> bool:
    """cuDNN has kernels for Blackwell and we have none, but it skips no work in a dense mask."""
    capability = environment.compute_capability or (0, 0)
    return capability >= _BLACKWELL and not cudnn_call.Plan.of(problem).dense

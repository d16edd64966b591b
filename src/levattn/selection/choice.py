"""Chooses a backend. A pure function: it touches no device, and logs and raises nothing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from levattn.backends import BACKENDS, PAGED_BACKENDS, install, limits
from levattn.backends.contract import Candidate
from levattn.backends.cudnn.graph import Graph
from levattn.machines.environment import Environment
from levattn.objection import NO_REMARKS, Objection, Remarks
from levattn.problem import AnyProblem, PagedProblem, Problem
from levattn.request import AttentionBackend, Request

_BLACKWELL = (10, 0)


class BackendUnavailableError(ValueError):
    """None of the requested backends can serve the call. The message gives every reason."""


@dataclass(frozen=True)
class Stock:
    """What Levanter would run for a call by itself."""

    name: str
    has_blackwell_kernel: bool = False
    """It is one of Levanter's CuTe kernels, is installed, and takes this call."""


@dataclass(frozen=True)
class Decision:
    problem: AnyProblem
    environment: Environment
    request: Request
    backend: AttentionBackend | None
    """Never AUTO. None when every candidate objects."""
    passed_over: tuple[tuple[AttentionBackend, Objection], ...]
    """Every objection of every candidate that ranks above `backend`."""
    stock: Stock | None = None
    remarks: Remarks = NO_REMARKS

    @property
    def notes(self) -> list[str]:
        """What a user should know of how the call is served."""
        if self.backend is None:
            return []
        if self.backend is AttentionBackend.LEVANTER:
            if self.stock and _stock_leads(self.environment, self.stock):
                return [f"levanter runs its own {self.stock.name}: we have no kernel for Blackwell"]
            return []
        notes = _candidates_for(self.problem)[self.backend].notes(self.problem, self.environment)
        replaced = [f"replaces Levanter's {self.stock.name}"] if self.stock else []
        remarks = [str(remark) for remark in self.remarks if remark]
        return [f"{self.backend} {note}" for note in notes + replaced] + remarks

    def __str__(self) -> str:
        call = f"{self.problem} on {self.environment.device}"
        if self.backend is None:
            headline = f"levattn: attention backend {self.request} cannot serve {call}"
        else:
            headline = f"levattn: using {self.backend} for {call}"
        reasons = [
            f"  {backend}: {self._advise(objection)}" for backend, objection in self.passed_over
        ]
        return "\n".join([headline, *reasons, *(f"  {note}" for note in self.notes)])

    def _advise(self, objection: Objection) -> Objection:
        """Another backend is a way out only for a call that has stopped, and has not tried them."""
        tried_all = {AttentionBackend.AUTO, AttentionBackend.REFERENCE} & set(self.request.backends)
        if self.backend is not None or tried_all or objection.fix:
            return objection
        return Objection(objection.reason, "ask for the backend auto, or add reference to the list")


def select(
    problem: AnyProblem,
    environment: Environment,
    request: Request,
    *,
    from_levanter: bool = False,
    stock: Stock | None = None,
    objections: Sequence[Objection] = (),
) -> Decision:
    """The first candidate with no objection to the call's forward or backward pass.

    Only a call that came `from_levanter` can be handed back to it, and `stock` says to what.
    `objections` are the caller's own, such as an argument that `Problem` cannot express; they count
    against all our backends.
    """
    passed_over: list[tuple[AttentionBackend, Objection]] = []
    for backend in _in_order(request, _ranking(problem, environment, from_levanter, stock)):
        if backend is AttentionBackend.LEVANTER:
            found = list(_against_levanter(problem, environment, from_levanter))
        elif (candidate := _candidates_for(problem).get(backend)) is None:
            found = [Objection("has no paged attention")]
        else:
            found = [
                *objections,
                *candidate.objections(problem, environment),
                *limits.undeclared(problem, candidate.HONOURS),
                *install.objections(backend, environment),
            ]
        if not found:
            return Decision(problem, environment, request, backend, tuple(passed_over), stock)
        passed_over += [(backend, objection) for objection in found]
    return Decision(problem, environment, request, None, tuple(passed_over), stock)


def _candidates_for(problem: AnyProblem) -> Mapping[AttentionBackend, Candidate[Any]]:
    return PAGED_BACKENDS if isinstance(problem, PagedProblem) else BACKENDS


def _against_levanter(
    problem: AnyProblem, environment: Environment, from_levanter: bool
) -> Iterator[Objection]:
    if not from_levanter:
        yield Objection(
            "serves only calls made by a Levanter model, got plain arrays",
            'pass backend="auto"',
        )
    if isinstance(problem, Problem) and problem.precise_gradients:
        yield limits.NO_PRECISE_GRADIENTS
    # XLA's flags are Levanter's to obey, but it never sees our key.
    asked_of_us = isinstance(problem, Problem) and problem.deterministic
    if (
        asked_of_us
        and not environment.xla_deterministic
        and environment.platform in ("cuda", "rocm")
    ):
        yield Objection(
            f"cannot promise a deterministic backward on {environment.device}",
            "remove attention_deterministic",
        )


def _in_order(request: Request, ranking: list[AttentionBackend]) -> list[AttentionBackend]:
    candidates = []
    for backend in request.backends:
        if backend is AttentionBackend.AUTO:
            candidates += ranking
        else:
            candidates.append(backend)
    return list(dict.fromkeys(candidates))


def _ranking(
    problem: AnyProblem, environment: Environment, from_levanter: bool, stock: Stock | None
) -> list[AttentionBackend]:
    """What `auto` stands for, best first."""
    fused = [AttentionBackend.FLASH, AttentionBackend.CUDNN]
    if isinstance(problem, PagedProblem):
        fused.remove(AttentionBackend.CUDNN)
    elif _cudnn_leads(problem, environment):
        fused.reverse()
    ours = [*fused, AttentionBackend.REFERENCE]
    if not from_levanter:
        return ours
    if environment.platform == "tpu":
        return [AttentionBackend.LEVANTER]  # it has a fused TPU kernel and we have none
    if stock and _stock_leads(environment, stock):
        return [AttentionBackend.LEVANTER, *ours]
    return [*ours, AttentionBackend.LEVANTER]  # reached only through the caller's objections


def _stock_leads(environment: Environment, stock: Stock) -> bool:
    return stock.has_blackwell_kernel and (environment.compute_capability or (0, 0)) >= _BLACKWELL


def _cudnn_leads(problem: Problem, environment: Environment) -> bool:
    """cuDNN has kernels for Blackwell and we have none, but it skips no work in a dense mask."""
    capability = environment.compute_capability or (0, 0)
    return capability >= _BLACKWELL and not Graph.of(problem).dense

"""The outcome of selection, and the words in which the log and the errors give it."""

from dataclasses import dataclass

from levattn.backends.contract import Implementation
from levattn.machines.environment import Environment
from levattn.objection import NO_REMARKS, Objection, Remarks
from levattn.problem import AnyProblem
from levattn.request import AttentionBackend, Request

_IMPRECISE = (
    "has no precise gradients, so dq and dk may be off where one key takes most of the weight. "
    "To demand them, set attention_precise_gradients: true"
)
_UNTESTED = "We have not tested this card. `levattn check` tests every kernel on it"

Times = tuple[tuple[str, float], ...]
"""Milliseconds of forward and backward on this card, by the implementation's name."""


def is_imprecise(each: Implementation, problem: AnyProblem) -> bool:
    """Whether it lacks precise gradients, where they are the default."""
    is_unset = getattr(problem, "precise_gradients", False) is None
    is_rounded = problem.dtype in ("bfloat16", "float16")
    return is_unset and is_rounded and "precise_gradients" not in each.honours


class BackendUnavailableError(ValueError):
    """None of the requested backends can serve the call. The message gives every reason."""


@dataclass(frozen=True)
class Decision:
    problem: AnyProblem
    environment: Environment
    request: Request
    implementation: Implementation | None
    """None when every candidate objects."""
    passed_over: tuple[tuple[AttentionBackend, Objection], ...]
    """Every objection of every candidate that ranks above it."""
    stock: Implementation | None = None
    """What Levanter would have run, for a call that came from it."""
    loans: tuple[Implementation, ...] = ()
    times: Times = ()
    remarks: Remarks = NO_REMARKS

    @property
    def backend(self) -> AttentionBackend | None:
        return self.implementation.backend if self.implementation else None

    @property
    def notes(self) -> list[str]:
        """What a user should know of how the call is served."""
        if self.implementation is None:
            return []
        notes, remarks = self.implementation.notes(self.problem, self.environment), []
        if is_imprecise(self.implementation, self.problem):
            notes += [_IMPRECISE]
        if self.implementation.forward:
            notes += [f"replaces Levanter's {self.stock.name}"] if self.stock else []
            remarks = [str(remark) for remark in self.remarks if remark]
        if self.times:
            times = ", ".join(f"{name} {ms:.3g} ms" for name, ms in self.times)
            remarks += [f"Forward and backward, timed on this card: {times}"]
        if not self.environment.is_tested and self.implementation is not self.stock:
            remarks += [_UNTESTED]
        return [f"{self.backend} {note}" for note in notes] + remarks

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

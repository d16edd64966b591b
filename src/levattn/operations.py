"""The two operations, each with all that `serve` and the selector need to know of it."""

from dataclasses import dataclass
from types import ModuleType

from levattn.backends import cudnn, flash, one_key, reference
from levattn.backends.contract import Implementation, Tier
from levattn.objection import Objection
from levattn.problem import AnyProblem, PagedProblem, Problem
from levattn.problem.record import FEATURES
from levattn.request import AttentionBackend
from levattn.sharding import dense as dense_cut
from levattn.sharding import paged as paged_cut
from levattn.trials import dense as dense_trials
from levattn.trials import paged as paged_trials


@dataclass(frozen=True, eq=False)
class Operation:
    problem_type: type
    anchor: str
    """The operand that must not move. Its device and its sharding are the call's."""
    sharding: ModuleType
    """Has `cut_for(problem, operands, the anchor's spec or None, the context strategy)`."""
    trials: ModuleType
    """As `levattn.trials` describes."""
    implementations: tuple[Implementation, ...]
    """The reference first. Within a tier, `auto` tries them in this order."""


def _lacking(backend: AttentionBackend, objection: Objection) -> Implementation:
    """Answers for a backend that is asked for by name, and has nothing to run."""
    return Implementation(
        name=backend.value,
        backend=backend,
        honours=set(FEATURES),
        tier=lambda *_: Tier.LAST_RESORT,
        objections=lambda *_: [objection],
    )


_PLAIN = Objection(
    "serves only calls made by a Levanter model, got plain arrays", 'pass backend="auto"'
)
NO_LEVANTER = _lacking(AttentionBackend.LEVANTER, _PLAIN)
_NO_CUDNN = _lacking(AttentionBackend.CUDNN, Objection("has no paged attention"))

DENSE = Operation(
    Problem,
    "q",
    dense_cut,
    dense_trials,
    (reference.DENSE, one_key.DENSE, *flash.DENSE, cudnn.PACKED, cudnn.DENSE),
)
PAGED = Operation(
    PagedProblem, "kv_pages", paged_cut, paged_trials, (reference.PAGED, *flash.PAGED, _NO_CUDNN)
)
ALL = (DENSE, PAGED)


def of(problem: AnyProblem) -> Operation:
    return next(each for each in ALL if isinstance(problem, each.problem_type))

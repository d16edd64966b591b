"""Objections that more than one backend raises."""

from collections.abc import Iterator, Set

from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import AnyProblem, Problem, record

USE_NEWER_GPU = "run on an A100 or a later GPU"

AMPERE = (8, 0)
HOPPER, DATA_CENTRE_BLACKWELL = 9, 10
"""Values of `generation`."""

_WORDS = {
    "precise_gradients": Objection(
        "has no precise gradients", "remove attention_precise_gradients"
    ),
    "soft_cap": Objection("has no soft cap, got {}"),
    "has_sinks": Objection("has no attention sinks"),
    "has_bias": Objection("takes no bias"),
    "has_alibi": Objection("has no ALiBi"),
    "dropout_rate": Objection(
        "cannot draw dropout from a JAX key, got a rate of {}", "set the attention dropout to 0"
    ),
}


def generation(machine: Environment) -> int | None:
    return machine.compute_capability[0] if machine.compute_capability else None


def undeclared(problem: AnyProblem, honoured: Set[str]) -> Iterator[Objection]:
    """So that no backend ignores a feature that is newer than it."""
    for name, value in record.features(problem).items():
        if name not in honoured:
            words = _WORDS.get(name, Objection(f"does not honour {name}, got {{}}"))
            yield Objection(words.reason.format(value), words.fix)


def nvidia_gpu(environment: Environment) -> Iterator[Objection]:
    if unused := environment.idle_gpu or environment.hidden_gpu:
        yield unused
    elif environment.platform != "cuda":
        yield Objection(
            f"needs an NVIDIA GPU, got platform {environment.platform}",
            "run on one, with levattn's `cuda` or `cuda12` extra",
        )
    elif (environment.compute_capability or AMPERE) < AMPERE:
        yield Objection(f"needs sm_80 or later, got {environment.device}", USE_NEWER_GPU)


def sizes_up_to(limit: int, problem: Problem) -> Iterator[Objection]:
    for name, size in (("head size", problem.head_size), ("value size", problem.value_size)):
        if size > limit:
            yield Objection(
                f"needs a {name} of at most {limit}, got {size}",
                "use more and smaller heads",
            )

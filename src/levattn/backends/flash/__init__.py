"""Our compiled flash attention kernels."""

from levattn.backends import limits
from levattn.backends.flash import families, needs
from levattn.backends.flash.passes import backward, forward
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem

__all__ = ["HONOURS", "backward", "forward", "notes", "objections"]

HONOURS = frozenset(
    {"causal", "window", "bidirectional_window", "shifted", "ranged", "packed"}
    | {"has_mask", "mask_per_head", "has_bias", "has_alibi", "has_sinks", "soft_cap"}
    | {"dropout_rate", "deterministic", "precision", "return_lse", "partial_keys"}
    | {"precise_gradients"}
)


def objections(problem: Problem, machine: Environment) -> list[Objection]:
    family = families.of(machine)
    return [
        *needs.objections(machine, problem.dtype, problem.precision),
        *(limits.sizes_up_to(family.largest_size, problem) if family.largest_size else ()),
    ]


def notes(problem: Problem, machine: Environment) -> list[str]:
    if not families.of(machine).narrows(problem):
        return []
    return [
        "computes float32 with scaled float16 products and float32 sums, as precise as JAX's "
        'default on a GPU (TF32). For exact products, ask for precision "highest"'
    ]

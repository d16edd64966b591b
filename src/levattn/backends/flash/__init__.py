"""Our compiled flash attention kernels: an implementation for each family and operation."""

import dataclasses
from functools import partial

from levattn.backends import install, limits
from levattn.backends.contract import Implementation
from levattn.backends.flash import families, needs, outliers, paged
from levattn.backends.flash.families import Family
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.request import AttentionBackend


def _objections(family: Family, problem: Problem, machine: Environment) -> list[Objection]:
    # The kernel for the gradient of a bias or of slopes has no paired form.
    paired = None if problem.has_bias or problem.has_alibi else family.paired_size
    largest = paired or family.largest_size
    return [
        *needs.objections(family, machine, problem.dtype, problem.precision),
        *(limits.sizes_up_to(largest, problem) if largest else ()),
    ]


def _notes(family: Family, problem: Problem, machine: Environment) -> list[str]:
    if not family.narrows(problem):
        return []
    return [
        "computes float32 with scaled float16 products and float32 sums, as precise as JAX's "
        'default on a GPU (TF32). For exact products, ask for precision "highest"'
    ]


def _dense(family: Family) -> Implementation:
    return Implementation(
        name=family.name,
        backend=AttentionBackend.FLASH,
        honours={"causal", "window", "bidirectional_window", "shifted", "ranged", "packed"}
        | {"has_mask", "mask_per_head", "has_bias", "has_alibi", "has_sinks", "soft_cap"}
        | {"dropout_rate", "deterministic", "precision", "return_lse", "partial_keys"}
        | {"precise_gradients"},
        tier=lambda *_: family.tier,
        is_offered=lambda _, machine: families.is_offered(family, machine),
        objections=partial(_objections, family),
        notes=partial(_notes, family),
        repair=install.rebuild,
        forward=partial(outliers.forward, family),
        backward=partial(outliers.backward, family),
        needs_output=lambda problem: problem.dtype == "float32",
    )


def _paged(family: Family) -> Implementation:
    return dataclasses.replace(
        _dense(family),
        honours=paged.HONOURS,
        objections=partial(paged.objections, family),
        notes=partial(paged.notes, family),
        forward=partial(paged.attend, family),
        backward=None,
    )


DENSE = tuple(map(_dense, families.ALL))
PAGED = tuple(map(_paged, families.ALL))

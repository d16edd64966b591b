"""Paged attention on the compiled kernels."""

import jax
import numpy as np

from levattn.backends.flash import needs, targets
from levattn.backends.flash.families import Family
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import PagedProblem
from levattn.problem.operands import UNBOUNDED
from levattn.problem.paged import PagedOperands

HONOURS = frozenset({"window", "soft_cap", "has_sinks", "precision"})


def objections(family: Family, problem: PagedProblem, machine: Environment) -> list[Objection]:
    size = problem.head_size
    found = needs.objections(family, machine, problem.product_dtype, problem.precision)
    # Padding the heads, as training does, would copy the cache.
    if family.largest_size and (size > family.largest_size or size % family.size_step):
        limit = f"a multiple of {family.size_step} up to {family.largest_size}"
        found.append(Objection(f"needs a head size that is {limit}, got {size}"))
    return found


def notes(family: Family, problem: PagedProblem, machine: Environment) -> list[str]:
    if problem.product_dtype in family.dtypes:
        return []
    return ["computes float32 with TF32 products, and prefills faster in bfloat16"]


def attend(
    family: Family, problem: PagedProblem, machine: Environment, operands: PagedOperands
) -> jax.Array:
    @jax.custom_batching.sequential_vmap
    def run(operands: PagedOperands) -> jax.Array:
        q = operands.q.astype(problem.product_dtype)
        arrays = operands._replace(q=q)._asdict()
        arrays["cache"] = arrays.pop("kv_pages")
        return targets.call(
            family,
            "paged",
            problem,
            arrays,
            {"out": jax.ShapeDtypeStruct(q.shape, q.dtype)},
            scale=np.float32(problem.scale),
            soft_cap=np.float32(problem.soft_cap or 0.0),
            window=np.int32(min(problem.window or UNBOUNDED, UNBOUNDED)),
        )["out"]

    return run(operands).astype(problem.dtype)

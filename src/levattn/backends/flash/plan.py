"""The mask in the form that the kernels read. `Plan` in csrc/call.h describes it."""

import jax
import jax.numpy as jnp
import numpy as np

from levattn.backends.flash import small, targets
from levattn.backends.flash.families import Family
from levattn.backends.flash.targets import Arrays, Struct
from levattn.problem import Problem
from levattn.problem.operands import Operands

_CELL_SIZE = 16


def make(family: Family, problem: Problem, operands: Operands) -> Arrays:
    """It takes microseconds, so each pass makes its own and none is kept in between."""
    p, present = problem, operands.present()
    ids: Arrays = {name: present[name] for name in ("q_ids", "kv_ids") if name in present}
    shapes = {"q_spans": (p.batch, p.q_len, 2), "rows": (p.batch, 3)}
    if family.on_gpu:
        shapes["kv_spans"] = (p.batch, p.kv_len, 2)
    results = {name: Struct(shape, jnp.int32) for name, shape in shapes.items()}
    if family.on_gpu and ids:
        results["strays"] = Struct((p.batch, p.q_len + p.kv_len), jnp.int32)
        if small.takes_strays(p):
            results["apart_counts"] = Struct((p.batch, 2), jnp.int32)
            results["apart_strays"] = Struct((p.batch, (p.q_len + p.kv_len) // 3 + 1, 3), jnp.int32)
    elif ids:
        results |= {
            name.replace("ids", "order"): Struct(x.shape, x.dtype) for name, x in ids.items()
        }
    plan = targets.call(
        family,
        "plan",
        problem,
        {"spans": jnp.stack([operands.span_begins, operands.span_ends], axis=-1), **ids},
        results,
        kv_len=np.int32(p.kv_len),
    )
    if operands.mask is not None and family.on_gpu:
        plan |= _pack_mask(family, problem, operands.mask)
    return plan | ids


def key_ends(plan: Arrays) -> jax.Array:
    return plan["rows"][:, 2]


def _pack_mask(family: Family, problem: Problem, mask: jax.Array) -> Arrays:
    """`MaskArrays` in csrc/call.h."""
    *leading, queries, keys = mask.shape

    def bits(lines: int, length: int) -> Struct:
        return Struct((*leading, lines, 1 if length == 1 else -(-length // 128) * 4), jnp.uint32)

    cells = Struct((*leading, *(-(-n // _CELL_SIZE) for n in (queries, keys))), jnp.uint8)
    results = {"query_bits": bits(queries, keys), "key_bits": bits(keys, queries)}
    return targets.call(family, "mask", problem, {"mask": mask}, results | {"mask_cells": cells})

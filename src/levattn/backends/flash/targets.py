"""Calls the compiled module's FFI targets, which take their arrays by name (csrc/ffi)."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from levattn.backends import varying
from levattn.backends.flash.families import Family
from levattn.machines import native
from levattn.problem import AnyProblem, PagedProblem, Problem

Arrays = dict[str, jax.Array]
Struct = jax.ShapeDtypeStruct

_DENSE = ("mask", "mask_cells", "query_bits", "key_bits", "bias", "query_lines", "key_lines")
_OF_ANY_GPU = ("mask", "bias", "small_forward", "small_backward")


def call(
    family: Family,
    step: str,
    problem: AnyProblem,
    operands: Mapping[str, jax.Array | None],
    results: Mapping[str, Struct],
    **attributes: Any,
) -> Arrays:
    """The first operand leads with the batch. One that is None is left out."""
    native.register()
    target = f"levattn_{'gpu' if step in _OF_ANY_GPU else family.name}_{step}"
    given = {name: x for name, x in operands.items() if x is not None}
    words = -(-_workspace_bytes(target, family, problem) // 4)
    wanted = {**results, "workspace": Struct((words,), jnp.int32)}
    names, rank = list(given), next(iter(given.values())).ndim

    @jax.custom_batching.custom_vmap
    def run(*arrays: jax.Array) -> list[jax.Array]:
        leading = arrays[0].shape[:-rank]
        types = [Struct(leading + x.shape, x.dtype) for x in wanted.values()]
        inputs = dict(zip(names, arrays, strict=True))
        if family.on_gpu and _may_meet_collectives():
            described = inputs | dict(zip(wanted, types, strict=True))
            inputs["ticket"] = varying.like(_load_kernels(target, described, attributes), arrays[0])
        found = jax.ffi.ffi_call(target, types)(
            *inputs.values(), arrays=" ".join([*inputs, *wanted]), **attributes
        )
        return [varying.like(x, arrays[0]) for x in found[:-1]]

    @run.def_vmap
    def rule(count: int, mapped: list[bool], *arrays: jax.Array) -> Any:
        """The handlers count every leading axis as batch, and repeat a dense array themselves."""

        def lead(name: str, x: jax.Array, is_mapped: bool) -> jax.Array:
            shared = name in _DENSE and math.prod(x.shape[:-3]) == 1
            return x if is_mapped else jax.lax.broadcast(x, (1 if shared else count,))

        return run(*map(lead, names, arrays, mapped)), [True] * len(results)

    return dict(zip(results, run(*given.values()), strict=True))


def has_float_keys(problem: Problem) -> bool:
    """The kernels give dk and dv in float32."""
    return problem.dtype == "float32" or problem.partial_keys


def _may_meet_collectives() -> bool:
    return jax.device_count() > 1


def _load_kernels(target: str, arrays: Mapping[str, Any], attributes: Any) -> jax.Array:
    """Calls the target's loader, which csrc/ffi/target.h describes."""
    stand_ins = [jnp.zeros((0, *x.shape), x.dtype) for x in arrays.values()]
    return jax.ffi.ffi_call(f"{target}_loader", Struct((1,), jnp.int32))(
        *stand_ins, arrays=" ".join([*arrays, "ticket"]), **attributes
    )


def _workspace_bytes(target: str, family: Family, p: AnyProblem) -> int:
    if isinstance(p, PagedProblem):
        shape = (1, p.tokens, 1, p.heads, p.kv_heads, p.head_size, p.head_size)
        return native.module().workspace_bytes(target, shape=shape)
    sizes = (size + -size % family.size_step for size in (p.head_size, p.value_size))
    return native.module().workspace_bytes(
        target,
        shape=(p.batch, p.q_len, p.kv_len, p.heads, p.kv_heads, *sizes),
        packed=p.packed,
        deterministic=p.deterministic,
        float_keys=has_float_keys(p),
        mask_heads=(p.heads if p.mask_per_head else 1) if p.has_mask else 0,
    )

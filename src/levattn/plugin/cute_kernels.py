"""Levanter's CuTe kernels for Marin's models, which `auto` ranks with ours off Hopper."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from levanter.grug import attention as grug

from levattn import settings
from levattn.backends import limits
from levattn.backends.contract import Implementation, Loan, Tier
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.plugin import stock_kernels
from levattn.problem import Problem

NATIVE, PORTABLE = "gpu_fa4_cute_sm100", "gpu_fa4_cute"
_INSTALL = "install Levanter's `gpu` extra, with the versions that it pins"
_NATIVE_GROUPS = (4, 6, 8)


def for_call(problem: Problem, given: dict[str, Any]) -> tuple[Implementation, ...]:
    """`given` has the arguments of Levanter's function."""
    mask, is_asked = given["mask"], given.get("implementation") in (NATIVE, PORTABLE)
    # They zero the rows of a negative id, and split an id that comes back. So a call with ids goes
    # to them only if the model would have sent it to one of them.
    if problem.packed and not is_asked:
        return ()
    refusals = []
    if not (isinstance(mask, grug.AttentionMask) and problem.causal):
        refusals += ["a causal AttentionMask"]
    if (problem.q_len, problem.head_size) != (problem.kv_len, problem.value_size):
        refusals += ["queries, keys and values of one length and size"]
    if len({given[name].dtype for name in "qkv"}) > 1 or problem.dtype not in (
        "bfloat16",
        "float16",
    ):
        refusals += [f"all inputs in bfloat16 or all in float16, got q in {given['q'].dtype}"]
    if not _are_placed_alike(*(given[name] for name in "qkv")):
        refusals += ["explicit mesh axes, with whole rows of keys placed like their queries"]
    return tuple(_lent(name, problem, tuple(refusals)) for name in (NATIVE, PORTABLE))


def _are_placed_alike(*qkv: jax.Array) -> bool:
    mesh = jax.sharding.get_abstract_mesh()

    def split(x: jax.Array) -> list[list[str]]:
        entries = [e if isinstance(e, tuple) else (e,) for e in jax.typeof(x).sharding.spec]
        return [[a for a in entry if mesh.shape.get(a, 1) > 1] for entry in entries]

    q, k, v = map(split, qkv)
    is_explicit = all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)
    return is_explicit and not q[3] and k == v == [q[0], [], q[2], []]


@functools.cache
def _lent(name: str, whole: Problem, refusals: tuple[str, ...]) -> Implementation:
    is_native = name == NATIVE
    if is_native and (whole.dtype, whole.head_size) != ("bfloat16", 128):
        refusals += (f"bfloat16 heads of 128, got {whole.dtype} heads of {whole.head_size}",)
    if is_native and whole.group not in _NATIVE_GROUPS:
        refusals += (f"4, 6 or 8 heads for each key head, got {whole.group}",)
    stock = stock_kernels.named(name)

    def is_offered(_: Problem, machine: Environment) -> bool:
        if is_native:
            return machine.compute_capability == (10, 0)
        return machine.has_cute and limits.generation(machine) not in (None, 7, limits.HOPPER)

    def objections(problem: Problem, machine: Environment) -> list[Objection]:
        found = [Objection(f"its {name} needs {what}") for what in refusals]
        if not (found or machine.has_cute):
            found = [Objection(f"its {name} needs CuTe and FlashAttention-4", _INSTALL)]
        return found + stock.objections(problem, machine)

    return dataclasses.replace(
        stock,
        tier=lambda *_: Tier.NATIVE if is_native else Tier.BORROWED,
        is_offered=is_offered,
        objections=objections,
        notes=lambda *_: [f"runs its own {name}"],
        repair=lambda _: _INSTALL,
        loan=Loan(whole, functools.partial(_attend, name)),
    )


def _attend(name: str, problem: Problem, **call: Any) -> jax.Array:
    mask = grug.AttentionMask.causal(sliding_window=problem.window)
    if problem.packed:
        mask = mask.with_segment_ids(call["segment_ids"][0])
    if problem.ranged:
        starts = call["key_ranges"][0]
        mask = mask.with_fa4_bounds(starts, jnp.ones_like(starts, bool))
    with settings.using(settings.Settings()):
        return grug.attention(call["q"], call["k"], call["v"], mask, implementation=name)

"""Packed rows (varlen) through cuDNN's graph API, with the handler in csrc/cudnn.

The batch becomes one run of documents. A graph has a fixed number of slots for them, and the
handler launches it again for those that are left.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from levattn.backends import varying
from levattn.backends.cudnn import folding
from levattn.backends.cudnn.graph import LENGTH_STEP, round_up
from levattn.backends.orders import run_starts
from levattn.machines import native
from levattn.problem import Problem
from levattn.problem.operands import Operands

_TOKENS_A_SLOT = 192
_MOST_SLOT_TOKENS = 2**22
"""cuDNN starts blocks for the whole row's length in every slot, so an empty slot costs time."""
_CROWDED_LENGTH = 16
_ALIGNMENT = 4
"""In entries of a table."""


class Spec(NamedTuple):
    """As in csrc/cudnn/graphs.h."""

    backward: bool
    float16: bool
    slots: int
    longest: int
    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    causal: bool
    window: int
    scale_bits: int


def fits(problem: Problem) -> bool:
    """As far as the trace shows. `misfits` tells the rest."""
    others = problem.has_mask or problem.shifted or problem.ranged
    is_plain = not others and problem.bidirectional_window is None
    return problem.packed and is_plain and problem.q_len == problem.kv_len


def misfits(operands: Operands) -> jax.Array:
    """Whether the keys have other ids than the queries, or an id comes back."""
    ids = operands.q_ids
    assert ids is not None
    comes_back = run_starts(ids).sum(1) != run_starts(jnp.sort(ids, 1)).sum(1)
    return comes_back.any() | jnp.any(ids != operands.kv_ids)


def is_crowded(ids: jax.Array) -> jax.Array:
    """Whether the documents need so many launches that a dense mask takes less time."""
    return run_starts(jnp.sort(ids, 1)).sum() * _CROWDED_LENGTH > ids.size


def attend(problem: Problem, operands: Operands) -> list[jax.Array]:
    return _forward(problem, *operands[:3], operands.q_ids)


@functools.partial(jax.jit, static_argnums=0)  # for its name: both passes have one FFI target
def _forward(problem: Problem, *arrays: jax.Array) -> list[jax.Array]:
    return folding.into_batch(functools.partial(_run, problem))(*arrays)


def differentiate(problem: Problem, operands: Operands, *rest: jax.Array) -> list[jax.Array]:
    """`rest` is the output, the log-sum-exp and the output's cotangent."""
    run = folding.into_batch(functools.partial(_run, problem))
    return run(*operands[:3], operands.q_ids, *rest)


def _run(
    p: Problem, q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, *rest: jax.Array
) -> list[jax.Array]:
    slots = max(2 * len(ids), min(ids.size // _TOKENS_A_SLOT, _MOST_SLOT_TOKENS // p.q_len))
    spec = Spec(
        backward=bool(rest),
        float16=p.dtype == "float16",
        slots=round_up(min(slots, folding.MAX_GRID - _ALIGNMENT), _ALIGNMENT),
        longest=round_up(p.q_len, LENGTH_STEP),
        tokens=ids.size,
        heads=p.heads,
        kv_heads=p.kv_heads,
        head_size=q.shape[3],
        value_size=v.shape[3],
        causal=p.causal or p.window is not None,
        window=p.window if p.window and p.window < p.q_len else 0,
        scale_bits=int(np.float32(p.scale).view(np.uint32)),
    )
    given = {"q": q, "k": k, "v": v} | dict(zip(("out", "lse", "d_out"), rest, strict=False))
    shapes = {"out": ((*q.shape[:3], v.shape[3]), q.dtype), "lse": (q.shape[:3], jnp.float32)}
    if rest:
        shapes = {f"d{name}": (given[name].shape, q.dtype) for name in "qkv"}
    return [varying.like(x, q) for x in launch(spec, given | tables(spec, ids), shapes)]


def tables(spec: Spec, ids: jax.Array) -> dict[str, jax.Array]:
    """They have room for documents of one token, and end in empty ones."""
    is_start = run_starts(ids).reshape(-1)
    entries = round_up(spec.tokens, spec.slots) + _ALIGNMENT
    numbers = jnp.where(is_start, jnp.cumsum(is_start, dtype=jnp.int32) - 1, entries)
    starts = jnp.full_like(numbers, spec.tokens, shape=entries + 1)
    starts = starts.at[numbers].set(jnp.arange(spec.tokens, dtype=jnp.int32), mode="drop")
    starts = starts.at[-1].set(spec.tokens)
    q, k, v = spec.heads * spec.head_size, spec.kv_heads * spec.head_size, spec.value_size
    strides = np.array([q, k, spec.kv_heads * v, spec.heads * v, spec.heads], np.int32)
    offsets = strides[:, None] * starts[None, :-1]
    return {
        "lengths": jnp.diff(starts),
        "offsets": jnp.stack([offsets, 0 * offsets], -1),  # int64, which JAX may not have
        "count": is_start.sum(dtype=jnp.int32),
    }


def launch(spec: Spec, given: dict[str, jax.Array], shapes: dict[str, tuple]) -> list[jax.Array]:
    native.register()
    shapes = shapes | {"workspace": ((-(-_prepare(spec) // 4) + 1,), jnp.int32)}
    types = [jax.ShapeDtypeStruct(*each) for each in shapes.values()]
    call = jax.ffi.ffi_call("levattn_cudnn_packed", types)
    found = call(*given.values(), arrays=" ".join([*given, *shapes]), spec=np.array(spec, np.int64))
    return list(found[:-1])


@functools.cache
def _prepare(spec: Spec) -> int:
    """Builds the graph on each GPU, in other threads, as that changes a thread's current one."""
    numbers = {device.local_hardware_id for device in jax.local_devices()}
    with ThreadPoolExecutor() as threads:
        return max(threads.map(functools.partial(native.module().prepare_cudnn, spec), numbers))

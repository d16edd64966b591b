"""Backward for many queries on few keys, whose work the GPU kernels divide by keys alone.

Parts of each row of queries become examples of their own, and the keys' gradients are summed.
"""

import dataclasses
from collections.abc import Set
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from levattn.backends.contract import Saved
from levattn.backends.flash import float32, passes, small
from levattn.backends.flash.families import Family
from levattn.problem import Problem, positions
from levattn.problem.operands import DECLARATIONS, Gradients, Operands
from levattn.problem.result import Result

_KEYS_A_BLOCK, _BUSY_BLOCKS = 128, 256
_LEAST_QUERIES = 512


def count(family: Family, p: Problem) -> int:
    """A power of two, which most long rows divide by without a padded copy."""
    if not family.on_gpu or small.takes_backward(family, p):  # those kernels cut for themselves
        return 1
    blocks = p.batch * p.heads * -(-p.kv_len // _KEYS_A_BLOCK)
    most = min(_BUSY_BLOCKS // blocks, p.q_len // max(_LEAST_QUERIES, 2 * p.kv_len))
    return 1 << max(most.bit_length() - 1, 0)


def backward(
    call: passes.Call,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
    survey: float32.Survey | None = None,
) -> Gradients:
    p, operands = call.problem, call.operands
    if (parts := count(call.family, p)) == 1:
        return passes.backward(call, saved, cotangent, wanted, survey)
    cut = _Cut(p.batch, parts, p.q_len)
    problem = dataclasses.replace(p, batch=p.batch * parts, q_len=cut.length, partial_keys=True)
    softmax, scales, rest, _ = saved.stats
    result, rest, cotangent, survey = jax.tree.map(
        lambda x: cut.fold(x, 1), (saved.result, rest, cotangent, survey)
    )
    softmax, scales = jax.tree.map(
        lambda x: cut.fold(x, 2 if x.ndim == 3 else None), (softmax, scales)
    )
    saved = Saved(result, passes.Stats(softmax, scales, rest, {}))
    in_parts = passes.Call(call.family, problem, cut.fold_operands(operands))
    found = passes.backward(in_parts, saved, cotangent, wanted, survey)
    return {name: cut.unfold(name, x, getattr(operands, name)) for name, x in found.items()}


@dataclass(frozen=True)
class _Cut:
    batch: int
    parts: int
    q_len: int

    @property
    def length(self) -> int:
        return -(-self.q_len // self.parts)

    def fold(self, x: jax.Array, axis: int | None) -> jax.Array:
        """`axis` is that of the queries. Those that pad it have empty spans."""
        x = jnp.broadcast_to(x, (self.batch, *x.shape[1:]))
        if axis is None:
            return jnp.repeat(x, self.parts, 0)
        padding = self.parts * self.length - self.q_len
        x = jnp.pad(x, [(0, padding * (each == axis)) for each in range(x.ndim)])
        x = x.reshape(*x.shape[:axis], self.parts, self.length, *x.shape[axis + 1 :])
        return jax.lax.collapse(jnp.moveaxis(x, axis, 1), 0, 2)

    def fold_operands(self, operands: Operands) -> Operands:
        folded = {
            name: self.fold(x, _query_axis(name, x))
            for name, x in operands.present().items()
            if _has_batch(name)
        }
        starts = self.length * jnp.arange(self.parts, dtype=jnp.int32)
        moved = jax.vmap(lambda x: positions.from_query(x, operands), out_axes=1)
        if names := folded.keys() & {"diagonals", "dropout_seeds"}:
            folded |= {n: jax.lax.collapse(getattr(moved(starts), n), 0, 2) for n in sorted(names)}
        return operands._replace(**folded)

    def unfold(self, name: str, gradient: jax.Array, operand: jax.Array) -> jax.Array:
        if not _has_batch(name):
            return gradient
        x = gradient.reshape(self.batch, self.parts, *gradient.shape[1:])
        if (axis := _query_axis(name, operand)) is None:
            x = x.sum(1)
        else:
            x = jax.lax.collapse(jnp.moveaxis(x, 1, axis), axis, axis + 2)
            x = jax.lax.slice_in_dim(x, 0, self.q_len, axis=axis)
        return x if len(operand) == self.batch else x.sum(0, keepdims=True)


def _has_batch(name: str) -> bool:
    return DECLARATIONS[name].axes[0] == "batch"


def _query_axis(name: str, x: jax.Array) -> int | None:
    axes = DECLARATIONS[name].axes
    return axis if "query" in axes and x.shape[axis := axes.index("query")] > 1 else None

"""A bias and its gradient in the GPU kernels' own orders, which csrc/call.h describes."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from levattn.backends.flash import targets
from levattn.backends.flash.families import Family
from levattn.backends.flash.targets import Arrays, Struct
from levattn.machines import native
from levattn.problem import Problem

_LEAST_READERS = 8
"""With fewer heads and examples to share it, making a copy costs more than reading it saves."""
_KEYS_A_STORE = 4


class _Order(enum.IntEnum):
    """As `BiasOrder`."""

    QUERY_LINES, KEY_LINES, GRADIENT = range(3)


def lines(family: Family, p: Problem, bias: jax.Array, *, of_keys: bool) -> Arrays:
    """For the kernels whose rows are queries, and if asked for those whose rows are keys."""
    if _readers(p, bias) < _LEAST_READERS or 1 in bias.shape[2:]:
        return {}
    padded = native.module().padded_length

    def copy(order: _Order, count: int, length: int) -> jax.Array:
        return _rearrange(family, p, bias, order, (count, padded(length)), bias.dtype)

    by_keys = {"key_lines": copy(_Order.KEY_LINES, p.kv_len, p.q_len)} if of_keys else {}
    return {"query_lines": copy(_Order.QUERY_LINES, p.q_len, p.kv_len)} | by_keys


def results(family: Family, p: Problem, bias: jax.Array) -> dict[str, Struct]:
    """`d_bias` or `bias_sums`, if the backward kernel can give the gradient as it goes."""
    can = max(p.head_size, p.value_size) <= family.sums_bias_up_to and not family.narrows(p)
    if not can or 1 in bias.shape[2:]:
        return {}
    if _readers(p, bias) == 1 and bias.dtype == p.dtype:
        keys = p.kv_len + -p.kv_len % _KEYS_A_STORE
        return {"d_bias": Struct((*bias.shape[:3], keys), bias.dtype)}
    shape = (*bias.shape[:2], p.kv_len, native.module().padded_length(p.q_len))
    return {} if p.deterministic else {"bias_sums": Struct(shape, jnp.float32)}


def gradient(family: Family, p: Problem, bias: jax.Array, found: Arrays) -> jax.Array:
    """From the array that `results` has asked for."""
    if "d_bias" in found:
        return found["d_bias"][..., : p.kv_len]
    dtype = bias.dtype if bias.dtype == p.dtype else jnp.dtype(jnp.float32)
    return _rearrange(family, p, found["bias_sums"], _Order.GRADIENT, bias.shape[2:], dtype)


def in_query_order(x: jax.Array, q_len: int) -> jax.Array:
    """Undoes `stats_place` along the last axis, and cuts off the padding."""
    query = jnp.arange(q_len, dtype=jnp.int32)
    return x.take((query & ~14) | (query & 6) << 1 | (query & 8) >> 2, -1, mode="clip")


def _readers(problem: Problem, bias: jax.Array) -> int:
    return problem.batch * problem.heads // (bias.shape[0] * bias.shape[1])


def _rearrange(
    family: Family, p: Problem, x: jax.Array, order: _Order, sizes: tuple, dtype: jnp.dtype
) -> jax.Array:
    result = {"to": Struct((*x.shape[:2], *sizes), dtype)}
    return targets.call(family, "bias", p, {"from": x}, result, order=np.int32(order))["to"]

"""The mask as one span of keys for each query: how the arguments make it, and what it hides."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from levattn.problem.operands import UNBOUNDED, Operands
from levattn.problem.record import Problem

Spans = tuple[jax.Array, jax.Array]
"""The begins and the ends, each int32 [batch, q_len]."""


def spans(
    shape: tuple[int, int, int],
    *,
    causal_offset: jax.Array | None,
    window: int | None,
    radius: int | None,
    ranges: tuple[jax.Array | None, jax.Array | None],
) -> Spans:
    """For `shape` = (batch, q_len, kv_len). No offset means that the call is not causal.

    The arrays are int32, within +-UNBOUNDED, and have two axes that broadcast to [batch, q_len].
    """
    batch, q_len, kv_len = shape
    query = jnp.arange(q_len, dtype=jnp.int32)[None]
    begins, ends = jnp.zeros((batch, q_len), jnp.int32), jnp.full((batch, q_len), kv_len, jnp.int32)
    if causal_offset is not None:
        query = jnp.clip(query + causal_offset, 1 - UNBOUNDED, UNBOUNDED - 2)  # no sum overflows
        ends = jnp.minimum(ends, query + 1)
    if window is not None:
        begins = jnp.maximum(begins, query - min(window, UNBOUNDED) + 1)
        ends = jnp.minimum(ends, query + 1)
    if radius is not None:
        begins = jnp.maximum(begins, query - min(radius, UNBOUNDED))
        ends = jnp.minimum(ends, query + min(radius, UNBOUNDED) + 1)
    if ranges[0] is not None:
        begins = jnp.maximum(begins, ranges[0])
    if ranges[1] is not None:
        ends = jnp.minimum(ends, ranges[1])
    return jnp.minimum(begins, kv_len), jnp.maximum(ends, 0)


class ByIds(NamedTuple):
    """The keys sorted by id and position. In that order each query sees one run of them."""

    order: jax.Array
    """int32 [batch, kv_len]: their positions."""
    runs: Spans

    def hulls(self, places: jax.Array | None = None) -> Spans:
        """From the first key that a query sees to the last, if the keys have moved to `places`."""
        first, after = self.runs
        order = (
            self.order
            if places is None
            else jnp.take_along_axis(places, self.order, 1, mode="clip")
        )
        begins, lasts = (
            jnp.take_along_axis(order, at, 1, mode="clip") for at in (first, after - 1)
        )
        return begins, jnp.where(first < after, lasts + 1, 0)


def within_documents(operands: Operands) -> Spans:
    """The spans, cut to run from the first key that a query sees to the last."""
    if operands.q_ids is None:
        return operands.span_begins, operands.span_ends
    return by_ids(operands).hulls()


def by_ids(operands: Operands, unroll: bool = False) -> ByIds:
    """With `unroll` the search compiles more slowly, and an accelerator runs it as one kernel."""
    batch, kv_len = (operands.k if operands.kv_ids is None else operands.kv_ids).shape[:2]
    positions = jnp.zeros_like(operands.span_ends, shape=(batch, kv_len))
    positions += jnp.arange(kv_len, dtype=jnp.int32)[None]
    if operands.q_ids is None or operands.kv_ids is None:
        return ByIds(positions, (operands.span_begins, operands.span_ends))
    ids, order = jax.lax.sort((operands.kv_ids, positions), num_keys=2)
    own = jnp.tile(operands.q_ids, 2)
    bounds = jnp.concatenate([operands.span_begins, operands.span_ends], 1)

    def halve(before: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        """`before` counts the keys that are known to come before (own, bounds)."""
        last = before + step - 1
        its_id, key = (jnp.take_along_axis(x, last, 1, mode="clip") for x in (ids, order))
        precedes = (last < kv_len) & ((its_id < own) | ((its_id == own) & (key < bounds)))
        return jnp.where(precedes, last + 1, before), None

    steps = 1 << jnp.arange(kv_len.bit_length(), dtype=jnp.int32)[::-1]
    first, after = jnp.split(jax.lax.scan(halve, 0 * bounds, steps, unroll=unroll)[0], 2, 1)
    return ByIds(order, (first, after))


def key_ends(spans: Spans) -> jax.Array:
    """[batch]: no query sees a key from here on."""
    begins, ends = spans
    return jnp.where(begins < ends, ends, 0).max(1)


def hides_densely(problem: Problem, operands: Operands) -> bool:
    """Whether more than the spans and ids may hide a key from every query."""
    return problem.has_mask or _is_padding_bias(problem, operands.bias)


def _is_padding_bias(problem: Problem, bias: jax.Array | None) -> bool:
    """To look for -inf in a bias with a query axis would take as long as a pass."""
    return bias is not None and bias.shape[2] == 1 and problem.soft_cap is None


def without_unseen_keys(problem: Problem, operands: Operands, key_ends: jax.Array) -> Operands:
    """Zeroes the keys and values past `key_ends`, and those that a dense mask helps to hide.

    They may hold anything, as the unused slots of a cache do, and 0 times NaN is NaN.
    """
    seen = jnp.arange(operands.k.shape[1], dtype=jnp.int32)[None] < key_ends[:, None]
    dense = [] if operands.mask is None else [operands.mask]
    if operands.bias is not None and _is_padding_bias(problem, operands.bias):
        dense.append(~jnp.isneginf(operands.bias))
    if dense:
        seen &= _seen_through(functools.reduce(jnp.logical_and, dense).any(1), operands)
    k, v = (jnp.where(seen[:, :, None, None], x, 0) for x in (operands.k, operands.v))
    return operands._replace(k=k, v=v)


def _seen_through(dense: jax.Array, operands: Operands) -> jax.Array:
    """[batch, kv_len]: some query sees the key. `dense` broadcasts to [batch, queries, keys]."""
    keys = jnp.arange(operands.k.shape[1], dtype=jnp.int32)
    if min(dense.shape[1:]) > 1:
        ids: Any = None if operands.q_ids is None else (operands.q_ids, operands.kv_ids)
        return (dense & visible((operands.span_begins, operands.span_ends), keys, ids)).any(1)
    # Such a mask may be for a row so long that pairs must not be counted.
    order, (first, after) = by_ids(operands)
    ends = jnp.where(dense.any(2), after, 0)
    rows = jnp.arange(len(order), dtype=jnp.int32)[:, None]
    reach = jax.lax.cummax(jnp.zeros_like(order).at[rows, first].max(ends, mode="drop"), 1)
    return dense.any(1) & jnp.zeros_like(order, bool).at[rows, order].set(keys[None] < reach)


def visible(spans: Spans, keys: jax.Array, ids: tuple[jax.Array, jax.Array] | None) -> jax.Array:
    """bool [batch, queries, keys] for some queries' spans, some keys' positions, and their ids."""
    keys = keys[None, None]
    allowed = (spans[0][..., None] <= keys) & (keys < spans[1][..., None])
    return allowed if ids is None else allowed & (ids[0][:, :, None] == ids[1][:, None, :])

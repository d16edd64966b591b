"""The mask as one span of keys for each query: how the arguments make it, and what it hides."""

import jax
import jax.numpy as jnp

from levattn.problem.operands import UNBOUNDED, Operands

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
        ends = jnp.minimum(ends, query + causal_offset + 1)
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


def within_documents(operands: Operands, unroll: bool = False) -> Spans:
    """The spans, cut to run from the first key with a query's id to the last.

    With `unroll` the search takes longer to compile, and an accelerator runs it as one kernel.
    """
    begins, ends = operands.span_begins, operands.span_ends
    if operands.q_ids is None or operands.kv_ids is None:
        return begins, ends

    def extents(q_ids: jax.Array, kv_ids: jax.Array) -> Spans:
        order = jnp.argsort(kv_ids, stable=True).astype(jnp.int32)
        first, after = (
            jnp.searchsorted(
                kv_ids[order], q_ids, side, method="scan_unrolled" if unroll else "scan"
            )
            for side in ("left", "right")
        )
        last = order[jnp.maximum(after - 1, 0)]
        return order[jnp.minimum(first, len(order) - 1)], jnp.where(first < after, last + 1, 0)

    first, after = jax.vmap(extents)(operands.q_ids, operands.kv_ids)
    return jnp.maximum(begins, first), jnp.minimum(ends, after)


def key_ends(spans: Spans) -> jax.Array:
    """[batch]: no query sees a key from here on."""
    begins, ends = spans
    return jnp.where(begins < ends, ends, 0).max(1)


def without_unseen_keys(operands: Operands, key_ends: jax.Array) -> Operands:
    """Zeroes the keys and values past `key_ends`, and those that the explicit mask always hides.

    They may hold anything, as the unused slots of a cache do, and 0 times NaN is NaN.
    """
    seen = jnp.arange(operands.k.shape[1], dtype=jnp.int32)[None] < key_ends[:, None]
    if operands.mask is not None:
        seen &= operands.mask.any((1, 2))
    k, v = (jnp.where(seen[:, :, None, None], x, 0) for x in (operands.k, operands.v))
    return operands._replace(k=k, v=v)


def visible(spans: Spans, keys: jax.Array, ids: tuple[jax.Array, jax.Array] | None) -> jax.Array:
    """bool [batch, queries, keys] for some queries' spans, some keys' positions, and their ids."""
    keys = keys[None, None]
    allowed = (spans[0][..., None] <= keys) & (keys < spans[1][..., None])
    return allowed if ids is None else allowed & (ids[0][:, :, None] == ids[1][:, None, :])

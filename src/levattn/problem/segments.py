"""Reads the `segment_ids` argument as two int32 arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike]

_Ids = jax.Array | np.ndarray


def normalise(
    value: SegmentIds, batch: int, q_len: int, kv_len: int
) -> tuple[jax.Array, jax.Array]:
    """[batch, q_len] and [batch, kv_len], equal wherever the given ids are."""
    q_given, kv_given = _pair(value, batch, q_len, kv_len)
    q_ids, kv_ids = _side("query", q_given, batch, q_len), _side("key", kv_given, batch, kv_len)
    dtypes = {q_ids.dtype, kv_ids.dtype}
    if dtypes == {np.dtype(np.uint32)} or all(np.can_cast(dtype, np.int32) for dtype in dtypes):
        return _int32(q_ids), _int32(kv_ids)
    return _ranks(q_ids, kv_ids)


def as_array(name: str, value: Any) -> _Ids:
    """What is not a JAX array stays in NumPy, as JAX would cut 64-bit ints to 32 bits."""
    if value is None:
        raise TypeError(f"{name} must be an array, got None.")
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value) if traced or isinstance(value, jax.Array) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got a {type(value).__name__}: {error}") from None


def _pair(value: Any, batch: int, q_len: int, kv_len: int) -> Any:
    if (
        isinstance(value, list)
        and len(value) == 2
        and all(np.ndim(x) and hasattr(x, "shape") for x in value)
    ):
        if batch == 2 and q_len == kv_len and value[0].ndim == value[1].ndim == 1:
            raise ValueError(
                "segment_ids is a list of two vectors at a batch of 2, which could be the two rows "
                "or the (query, key) pair. Stack the rows, or pass the pair as a tuple."
            )
        return value
    if not isinstance(value, tuple):
        if q_len != kv_len:
            raise ValueError(
                f"segment_ids must be a (query, key) tuple when the lengths differ, "
                f"got one array for {q_len} queries and {kv_len} keys."
            )
        return value, value
    if len(value) != 2:
        raise ValueError(f"segment_ids must be an array or a pair, got a tuple of {len(value)}.")
    return value


def _side(side: str, value: Any, batch: int, length: int) -> _Ids:
    ids = as_array(f"The {side} segment_ids", value)
    shapes = ((batch, length), (1, length), (length,))
    if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.shape not in shapes:
        raise ValueError(
            f"The {side} segment_ids must be ints of shape {shapes[0]}, "
            f"got {ids.dtype} {ids.shape}."
        )
    if isinstance(ids, np.ndarray) and (ids.astype(np.int32) == ids).all():
        ids = ids.astype(np.int32)
    return ids.__array_namespace__().broadcast_to(ids, (batch, length))


def _int32(ids: _Ids) -> jax.Array:
    """The low 32 bits."""
    return jnp.asarray(ids.astype(np.int32))


def _ranks(q_ids: _Ids, kv_ids: _Ids) -> tuple[jax.Array, jax.Array]:
    """Numbers the distinct ids of each row. They are compared as a sign and two 32-bit words."""

    def words(ids: _Ids) -> list[jax.Array]:
        sign = -_int32(ids < 0)
        return [sign, _int32(ids >> 32) if ids.dtype.itemsize == 8 else sign, _int32(ids)]

    keys = [jnp.concatenate(pair, axis=1) for pair in zip(words(q_ids), words(kv_ids), strict=True)]
    places = jax.lax.broadcasted_iota(jnp.int32, keys[0].shape, 1)
    *keys, places = jax.lax.sort([*keys, places], dimension=1, num_keys=3)
    changes = jnp.stack([jnp.diff(key, axis=1, prepend=key[:, :1]) != 0 for key in keys]).any(0)
    _, ranks = jax.lax.sort([places, changes.cumsum(1, dtype=jnp.int32)], dimension=1)
    return ranks[:, : q_ids.shape[1]], ranks[:, q_ids.shape[1] :]

"""A replacement for `jax.nn.dot_product_attention`."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from levattn import api
from levattn.adapters import batches
from levattn.problem import values


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """The signature and meaning of `jax.nn.dot_product_attention`, for any number of batch axes.

    A query that sees no key gives zeros and a residual of -inf, where JAX gives the values' mean.
    `implementation` may name any of our backends, and "xla" means `reference`.
    """
    query, key, value = map(jnp.asarray, (query, key, value))
    batch = batches.axes_of(query, key, value)
    shape = (*query.shape[:-1], value.shape[-1])
    if batches.is_empty(query, value):
        out = jnp.zeros(shape, query.dtype)
        return (out, jnp.full(shape[:-1], -jnp.inf, out.dtype)) if return_residual else out
    q, k, v = (batches.flatten("query", x, batch) for x in (query, key, value))
    q, scale = values.fold_scale(q, scale)

    positions = jnp.arange(q.shape[1], dtype=jnp.int32)[None]
    start = end = window = None
    if local_window_size is not None:
        left, right = _sides(local_window_size, max(q.shape[1], k.shape[1]))
        if left >= 0 and (right == 0 or (is_causal and right > 0)):
            window = left + 1  # cuDNN needs no dense mask for this form
        else:
            start, end = positions - left, positions + right + 1
    if key_value_seq_lengths is not None:
        lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch)
        end = lengths if end is None else jnp.minimum(end, lengths)
    if query_seq_lengths is not None:
        real = positions < _lengths("query_seq_lengths", query_seq_lengths, batch)
        # Empty ranges at the last key still rise with the query, which the kernels run fastest.
        start = jnp.where(real, 0 if start is None else start, k.shape[1])

    result = api.attention(
        q,
        k,
        v,
        causal=is_causal,
        window=window,
        key_ranges=None if start is None and end is None else (start, end),
        mask=None if mask is None else batches.flatten("mask", mask, batch),
        bias=None if bias is None else batches.flatten("bias", bias, batch),
        scale=scale,
        return_lse=return_residual,
        backend="reference" if implementation == "xla" else implementation,
    )
    if not return_residual:
        return result.astype(query.dtype).reshape(shape)
    out, lse = (x.astype(query.dtype) for x in result)
    return out.reshape(shape), jax.lax.stop_gradient(lse).reshape(shape[:-1])


def _sides(size: Any, longest: int) -> tuple[int, int]:
    try:
        left, right = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"local_window_size must be an int or two ints, got {size!r}.") from None
    return min(left, longest), min(right, longest)


def _lengths(name: str, given: ArrayLike, batch: tuple[int, ...]) -> jax.Array:
    lengths = batches.flatten(name, given, batch, rank=0)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"{name} must hold ints, got {lengths.dtype}.")
    return lengths[:, None]

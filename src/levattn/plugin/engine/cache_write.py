"""Writes a step's keys and values to the cache in one scatter. Levanter loops over the tokens."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from levattn import settings
from levattn.machines import detection
from levattn.request import AttentionBackend


def write(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> jax.Array:
    return _scatter(*args) if _is_ours() and not kwargs else stock(*args, **kwargs)


def _is_ours() -> bool:
    wanted = settings.current().request
    if wanted is None or wanted.backends[0] is AttentionBackend.LEVANTER:
        return False
    return wanted.backends[0] is not AttentionBackend.AUTO or detection.current().platform != "tpu"


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(
    cache: jax.Array,
    pages: jax.Array,
    slots: jax.Array,
    k: jax.Array,
    v: jax.Array,
    count: jax.Array,
) -> jax.Array:
    """Only the first `count` tokens are real."""
    rows = jnp.stack([k, v], axis=2).reshape(len(k), *cache.shape[2:]).astype(cache.dtype)
    pages = jnp.where(jnp.arange(len(k)) < count, pages, len(cache))
    return cache.at[pages, slots].set(rows, mode="drop", wrap_negative_indices=False)

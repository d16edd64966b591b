"""The rule for vmap, within what cuDNN can address."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

MAX_ELEMENTS = 2**31 - 1
"""cuDNN's offsets into an array are 32 bits wide."""
MAX_GRID = 65535
"""Batch and heads each index a CUDA grid dimension."""


def into_batch(function: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """Makes vmap enlarge the batch, which leads every argument and result of `function`.

    Where that would pass a limit, the mapped calls run one after another.
    """
    folded = jax.custom_batching.custom_vmap(function)

    @folded.def_vmap
    def rule(count: int, mapped: list[Any], *arguments: Any) -> tuple[list[jax.Array], list[bool]]:
        def lead(x: jax.Array, is_mapped: bool) -> jax.Array:
            return x if is_mapped else jnp.broadcast_to(x, (count, *x.shape))

        led = jax.tree.map(lead, list(arguments), mapped)
        q, k = led[:2]  # some of cuDNN's scratch arrays have the keys for every head
        largest = max(k.size * q.shape[3] // k.shape[3], *(x.size for x in jax.tree.leaves(led)))
        if largest > MAX_ELEMENTS or count * q.shape[1] > MAX_GRID:
            results = jax.lax.map(lambda each: folded(*each), led)
        else:
            results = folded(*jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), led))
            results = [x.reshape(count, -1, *x.shape[1:]) for x in results]
        return results, [True] * len(results)

    return folded

"""Any number of batch axes, as the one that `levattn.attention` takes."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def axes_of(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[int, ...]:
    if query.ndim < 3 or any(x.ndim < 3 or x.shape[:-3] != query.shape[:-3] for x in (key, value)):
        raise ValueError(
            "query, key and value must be [batch..., length, heads, size] with equal batch axes, "
            f"got {query.shape}, {key.shape} and {value.shape}."
        )
    return query.shape[:-3]


def is_empty(query: jax.Array, value: jax.Array) -> bool:
    """There is no result to compute, or no key to compute it from."""
    return 0 in (*query.shape[:-1], *value.shape)


def flatten(name: str, given: ArrayLike, batch: tuple[int, ...], rank: int = 3) -> jax.Array:
    """`rank` axes follow the batch's. What all examples share keeps a batch of 1."""
    x = jnp.asarray(given)
    shape = (1,) * (len(batch) + rank - x.ndim) + x.shape
    split = len(shape) - rank
    own, rest = shape[:split], shape[split:]
    if math.prod(own) == 1:
        return x.reshape(1, *rest)
    if len(own) > len(batch) or not np.all((np.array(own) == batch) | (np.array(own) == 1)):
        raise ValueError(f"{name} must broadcast to the batch axes {batch}, got {x.shape}.")
    return jnp.broadcast_to(x.reshape(shape), (*batch, *rest)).reshape(math.prod(batch), *rest)

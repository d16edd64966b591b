"""What every backend returns, and how the results for disjoint sets of keys merge."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


class Result(NamedTuple):
    out: jax.Array
    """[batch, q_len, heads, value_size], in q's dtype"""
    lse: jax.Array | None = None
    """float32 [batch, q_len, heads], if `Problem.return_lse` is set. The natural log of the
    softmax's denominator: with the sinks, before dropout, and -inf where nothing is seen."""


def merge(*parts: tuple[ArrayLike, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    """The (out, lse) of attention over the union of disjoint sets of keys.

    Each part is what `levattn.attention(..., return_lse=True)` gave for the same queries and one
    of the sets. Give the sinks to one part only. A query may see nothing in some parts, or in all.
    """
    if not parts:
        raise ValueError("merge needs at least one (out, lse) pair, got none.")
    outs, lses = zip(*(_checked(index, part) for index, part in enumerate(parts)), strict=True)
    if len(shapes := {out.shape for out in outs}) > 1:
        raise ValueError(f"The parts' outputs must have one shape, got {sorted(shapes)}.")

    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    empty = jnp.isneginf(peak)
    weights = [jnp.exp(lse - jnp.where(empty, 0, peak)) for lse in lses]
    total = jnp.where(empty, 1, sum(weights))
    dtype = jnp.result_type(*outs)
    wide = dtype if dtype.itemsize > 2 else jnp.float32
    terms = [
        (w / total).astype(wide)[..., None] * x.astype(wide)
        for w, x in zip(weights, outs, strict=True)
    ]
    lse = jnp.where(empty, -jnp.inf, peak + jnp.log(total))
    return functools.reduce(jnp.add, terms).astype(dtype), lse


def _checked(index: int, part: tuple[ArrayLike, ArrayLike]) -> tuple[jax.Array, jax.Array]:
    if not isinstance(part, tuple | list) or len(part) != 2 or any(x is None for x in part):
        raise TypeError(
            f"Part {index} must be an (out, lse) pair, got {type(part).__name__}. "
            "Call levattn.attention with return_lse=True, and pass each part as its own argument."
        )
    out, lse = map(jnp.asarray, part)
    if out.ndim == 0 or lse.shape != out.shape[:-1]:
        raise ValueError(
            f"Part {index} has an output of shape {out.shape}, so its lse must be "
            f"{out.shape[:-1]}, got {lse.shape}."
        )
    return out, lse.astype(jnp.float32)

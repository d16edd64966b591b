"""Inside `shard_map`, JAX has to be told that a new array differs between devices."""

from collections.abc import Iterable

import jax


def axes_of(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def over(x: jax.Array, axes: Iterable[str]) -> jax.Array:
    missing = tuple(sorted(set(axes) - axes_of(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def like(x: jax.Array, model: jax.Array) -> jax.Array:
    return over(x, axes_of(model))

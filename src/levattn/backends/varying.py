"""Inside `shard_map`, JAX has to be told that a new array differs between devices."""

import jax


def like(x: jax.Array, model: jax.Array) -> jax.Array:
    axes = tuple(sorted(jax.typeof(model).manual_axis_type.varying))
    return jax.lax.pcast(x, axes, to="varying") if axes else x

"""A `vmap` over a dimension that an Explicit mesh axis splits.

Such an axis stays Explicit inside a `shard_map`, and XLA cannot split a custom call along it. So
each pass gets a `shard_map` of its own around the mapped call.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec


def locally(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which under such a vmap each device runs on its own share."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(_count: int, mapped: list[Any], *arguments: Any) -> Any:
        flags, structure = jax.tree.flatten(tuple(mapped))
        leaves = jax.tree.leaves(arguments)
        run = jax.vmap(
            lambda *x: function(*jax.tree.unflatten(structure, x)),
            [0 if f else None for f in flags],
        )
        entry = jax.typeof(leaves[flags.index(True)]).sharding.spec[0]
        if entry is not None:
            run = jax.shard_map(
                run,
                in_specs=tuple(PartitionSpec(entry if flag else None) for flag in flags),
                out_specs=PartitionSpec(entry),
                axis_names=set(entry) if isinstance(entry, tuple) else {entry},
                check_vma=False,
            )
        results = locally(run)(*leaves)
        return results, jax.tree.map(lambda _: True, results)

    return wrapped

"""Where an array lies on the mesh, as far as can be told while tracing."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

Axes = tuple[str, ...]
"""The mesh axes that one dimension is split over, outermost first."""

_USUAL_DIMENSION = {"context": 1, "model": 2, "tensor": 2}
"""What a mesh axis of this name splits when nothing else tells. Any other splits the batch."""


def is_trivial(mesh: Mesh | AbstractMesh) -> bool:
    """There is nothing to cut, and no `shard_map` is needed."""
    return not mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes)


def reshard(mesh: Mesh | AbstractMesh, x: jax.Array, spec: PartitionSpec) -> jax.Array:
    explicit = [tuple(a for a in entry_axes(entry) if a in mesh.explicit_axes) for entry in spec]
    return jax.reshard(x, NamedSharding(mesh, jax.P(*explicit))) if mesh.explicit_axes else x


def _concrete_sharding(x: jax.Array) -> NamedSharding | None:
    sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
    return sharding if isinstance(sharding, NamedSharding) else None


def mesh_of(q: jax.Array) -> Mesh | AbstractMesh:
    """The mesh in context, or else the one that q lies on."""
    mesh = jax.sharding.get_abstract_mesh()
    return (_concrete_sharding(q) or jax.typeof(q).sharding).mesh if mesh.empty else mesh


def spec_of(x: jax.Array) -> PartitionSpec:
    """A tracer's has only the Explicit axes."""
    return (_concrete_sharding(x) or jax.typeof(x).sharding).spec


def axes_of(x: jax.Array, mesh: Mesh | AbstractMesh) -> list[Axes]:
    """The axes of x's batch, positions and heads. For a tracer's Auto axes it goes by name."""
    found = dimensions(spec_of(x))
    for axis in () if _concrete_sharding(x) else mesh.auto_axes:
        found[_USUAL_DIMENSION.get(axis, 0)] += (axis,)
    return found


def dimensions(spec: PartitionSpec, count: int = 3) -> list[Axes]:
    return [entry_axes(entry) for entry in [*spec, *[None] * count][:count]]


def entry_axes(entry: Any) -> Axes:
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)

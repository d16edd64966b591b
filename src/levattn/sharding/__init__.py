"""Runs a backend under `shard_map`. XLA would gather a bare custom call's operands everywhere."""

import functools
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from levattn.problem import Problem
from levattn.problem.operands import Operands
from levattn.request import AttentionBackend
from levattn.selection import dispatch
from levattn.sharding import local as sharding_local
from levattn.sharding.cutting import Axes, Plan, cut

_USUAL_DIMENSION = {"context": 1, "model": 2, "tensor": 2}
"""What a mesh axis of this name splits when nothing else tells. Any other splits the batch."""


def plan(problem: Problem, operands: Operands, spec: PartitionSpec | None = None) -> Plan:
    """How to cut the call over the current mesh. `spec` is q's sharding, if the caller knows it."""
    mesh = _mesh(operands.q)
    if spec is not None:
        _check(spec, mesh)
    if not mesh.explicit_axes and all(mesh.shape[axis] == 1 for axis in mesh.auto_axes):
        return Plan(whole=problem)
    batch, positions, heads = _of(operands.q, mesh) if spec is None else _dimensions(spec)
    # Splitting keys that are known to be whole would only make us gather them again.
    split = set(_of(operands.k, mesh)[1]) | set(mesh.auto_axes)
    return cut(
        problem,
        mesh,
        batch=batch,
        positions=positions,
        heads=heads,
        keys_are_split=split >= set(positions),
        vmapped=_vmapped_axes(),
    )


def run(backend: AttentionBackend, plan: Plan, operands: Operands) -> jax.Array:
    """[batch, q_len, heads, value_size], sharded as the plan has q."""
    operands = sharding_local.vary_alike(operands)
    if plan.mesh is None:
        return dispatch.run(backend, plan.whole, operands)
    return _run_sharded(backend, plan, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_sharded(backend: AttentionBackend, plan: Plan, operands: Operands) -> jax.Array:
    mesh, specs = plan.mesh, _specs(plan, operands)
    assert mesh is not None
    if mesh.explicit_axes:  # shard_map moves no data along these by itself
        operands = jax.tree.map(functools.partial(_reshard, mesh), operands, specs)
    attend = functools.partial(dispatch.run, backend, plan.local)
    body: Any = functools.partial(sharding_local.serve, plan, attend)
    if jax.typeof(operands.q).manual_axis_type.varying:
        # The caller's shard_map left us some axes. JAX cannot lower residuals that vary over both
        # its axes and ours, so keep none.
        body = jax.checkpoint(body)
    return jax.shard_map(
        body,
        mesh=mesh,
        axis_names=frozenset(mesh.axis_names) - set(mesh.manual_axes),
        in_specs=(specs,),
        out_specs=specs.q,
        # Unchecked, backward sums over idle axes for nothing. Checked, a sharded vmap fails.
        check_vma=not plan.vmapped,
    )(operands)


def _specs(plan: Plan, operands: Operands) -> Any:
    """An `Operands` of partition specs."""
    batch, positions, heads = plan.batch, plan.positions, plan.heads
    keys, scores = (batch, plan.kv_positions, plan.kv_heads), (batch, heads, positions)
    dimensions = {
        "q": (batch, positions, heads),
        "k": keys,
        "v": keys,
        "band": (batch,),
        "q_ids": (batch, positions),
        "kv_ids": (batch,),
        "mask": scores,
        "bias": scores,
        "sinks": (heads,),
        "dropout_seeds": (batch, heads),
    }

    def spec(name: str, x: jax.Array) -> PartitionSpec:
        # A mask or a bias is not split where it broadcasts.
        pairs = zip(dimensions[name], x.shape, strict=False)
        return PartitionSpec(*(axes if size >= plan.size(axes) else () for axes, size in pairs))

    present = {name: x for name, x in operands._asdict().items() if x is not None}
    specs: dict[str, Any] = {name: spec(name, x) for name, x in present.items()}
    return Operands(**specs)


def _reshard(mesh: Mesh | AbstractMesh, x: jax.Array, spec: PartitionSpec) -> jax.Array:
    explicit = [tuple(a for a in _axes(entry) if a in mesh.explicit_axes) for entry in spec]
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec(*explicit)))


def _vmapped_axes() -> Axes:
    """The `spmd_axis_name` of any enclosing vmap, which Haliax's sets from its axis mapping."""
    from jax._src.core import get_axis_env  # JAX has no public way to ask

    return tuple(sorted(map(str, get_axis_env().spmd_axis_names)))


def _concrete_sharding(x: jax.Array) -> NamedSharding | None:
    sharding = None if isinstance(x, jax.core.Tracer) else x.sharding
    return sharding if isinstance(sharding, NamedSharding) else None


def _mesh(q: jax.Array) -> Mesh | AbstractMesh:
    """The mesh in context, or else the one that q lies on."""
    mesh = jax.sharding.get_abstract_mesh()
    return (_concrete_sharding(q) or jax.typeof(q).sharding).mesh if mesh.empty else mesh


def _of(x: jax.Array, mesh: Mesh | AbstractMesh) -> list[Axes]:
    """The axes of x's batch, positions and heads. A tracer's type has only the Explicit ones."""
    if sharding := _concrete_sharding(x):
        return _dimensions(sharding.spec)
    dimensions = _dimensions(jax.typeof(x).sharding.spec)
    for axis in mesh.auto_axes:
        dimensions[_USUAL_DIMENSION.get(axis, 0)] += (axis,)
    return dimensions


def _dimensions(spec: PartitionSpec) -> list[Axes]:
    return [_axes(entry) for entry in [*spec, None, None, None][:3]]


def _axes(entry: Any) -> Axes:
    if entry is None or entry is PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def _check(spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> None:
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"spec must be a jax.sharding.PartitionSpec, got {spec!r}.")
    if any(_axes(entry) for entry in tuple(spec)[3:]):
        raise ValueError(f"spec may split only q's batch, length and heads, got {spec}.")
    for axis in (axis for axes in _dimensions(spec) for axis in axes):
        if not mesh.empty and axis not in mesh.axis_names:
            raise ValueError(f"spec names the axis {axis!r}, but the mesh has {mesh.axis_names}.")

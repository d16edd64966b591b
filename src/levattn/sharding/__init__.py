"""Runs a backend under `shard_map`. XLA would gather a bare custom call's operands everywhere."""

import functools
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from levattn import settings
from levattn.backends import sharded_vmap
from levattn.backends.runner import Runner
from levattn.problem import Problem
from levattn.problem.operands import DECLARATIONS, Operands
from levattn.problem.result import Result
from levattn.request import ContextStrategy
from levattn.sharding import cutting, local, placement
from levattn.sharding.cutting import Axes, Cut


def cut_for(
    problem: Problem,
    operands: Operands,
    spec: PartitionSpec | None = None,
    strategy: str | None = None,
) -> Cut:
    """How to cut the call over the current mesh. `spec` is q's sharding, if the caller knows it."""
    asked = ContextStrategy.parse(
        settings.current().context_strategy if strategy is None else strategy
    )
    mesh = placement.mesh_of(operands.q)
    if spec is not None:
        _check(spec, mesh)
    if placement.is_trivial(mesh):
        return Cut(whole=problem)
    batch, positions, heads = (
        placement.axes_of(operands.q, mesh) if spec is None else placement.dimensions(spec)
    )
    # Splitting keys that are known to be whole would only make us gather them again.
    split = set(placement.axes_of(operands.k, mesh)[1]) | set(mesh.auto_axes)
    return cutting.over(
        problem,
        mesh,
        batch=batch,
        positions=positions,
        heads=heads,
        keys_are_split=split >= set(positions),
        vmapped=_vmapped_axes(),
        strategy=asked,
    )


def run(runner: Runner, cut: Cut, operands: Operands) -> Result:
    """The result is sharded as the cut has q."""
    operands = local.vary_alike(operands)
    if cut.mesh is None:
        return runner.attend(cut.whole, operands)
    return _run_sharded(runner, cut, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_sharded(runner: Runner, cut: Cut, operands: Operands) -> Result:
    mesh, specs = cut.mesh, _specs(cut, operands)
    assert mesh is not None
    if mesh.explicit_axes:  # shard_map moves no data along these by itself
        operands = jax.tree.map(functools.partial(placement.reshard, mesh), operands, specs)
    body: Any = functools.partial(local.serve, cut, runner)
    if jax.typeof(operands.q).manual_axis_type.varying:
        # The caller's shard_map left us some axes. JAX cannot lower residuals that vary over both
        # its axes and ours, so keep none.
        body = jax.checkpoint(body)
    return jax.shard_map(
        body,
        mesh=mesh,
        axis_names=frozenset(mesh.axis_names) - {*mesh.manual_axes, *sharded_vmap.explicit_axes()},
        in_specs=(specs,),
        out_specs=specs.q,
        # Unchecked, backward sums over idle axes for nothing. Checked, a sharded vmap fails.
        check_vma=not cut.vmapped,
    )(operands)


def _specs(cut: Cut, operands: Operands) -> Any:
    """An `Operands` of partition specs."""
    splits = {
        "batch": cut.batch,
        "query": cut.positions,
        "key": cut.kv_positions,
        "every_key": (),
        "head": cut.heads,
        "kv_head": cut.kv_heads,
    }

    def spec(name: str, x: jax.Array) -> PartitionSpec:
        # A mask or a bias is not split where it broadcasts.
        pairs = zip(map(splits.__getitem__, DECLARATIONS[name].axes), x.shape, strict=False)
        return PartitionSpec(*(axes if size >= cut.size(axes) else () for axes, size in pairs))

    specs: dict[str, Any] = {name: spec(name, x) for name, x in operands.present().items()}
    return Operands(**specs)


def _vmapped_axes() -> Axes:
    """Those of any enclosing vmap. Haliax's sets `spmd_axis_name` from its axis mapping."""
    named = sharded_vmap.axis_environment().spmd_axis_names
    return tuple(sorted(map(str, named))) + sharded_vmap.explicit_axes()


def _check(spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> None:
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"spec must be a jax.sharding.PartitionSpec, got {spec!r}.")
    if any(placement.entry_axes(entry) for entry in tuple(spec)[3:]):
        raise ValueError(f"spec may split only q's batch, length and heads, got {spec}.")
    for axis in (axis for axes in placement.dimensions(spec) for axis in axes):
        if not mesh.empty and axis not in mesh.axis_names:
            raise ValueError(f"spec names the axis {axis!r}, but the mesh has {mesh.axis_names}.")

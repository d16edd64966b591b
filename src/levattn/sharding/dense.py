"""Cuts dense attention over the current mesh."""

import dataclasses
import math
from collections.abc import Sequence

from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from levattn import jax_private
from levattn.objection import Objection, Remarks
from levattn.problem import Problem
from levattn.problem.operands import Operands
from levattn.request import ContextStrategy
from levattn.sharding import context, placement
from levattn.sharding.cut import Cut
from levattn.sharding.placement import Axes


def cut_for(
    problem: Problem, operands: Operands, spec: PartitionSpec | None, strategy: ContextStrategy
) -> Cut:
    """With as many of q's mesh axes as divide their dimension. The rest replicate."""
    mesh = placement.mesh_of(operands.q)
    if spec is not None:
        _check(spec, mesh)
    if placement.is_trivial(mesh):
        return Cut(whole=problem)
    splits = placement.axes_of(operands.q, mesh) if spec is None else placement.dimensions(spec)
    sizes = ("batch", problem.batch), ("length", problem.q_len), ("heads", problem.heads)
    wanted = dict(zip(sizes, splits, strict=True))
    vmapped = sum(jax_private.vmapped_axes(), ())  # Haliax's vmap sets `spmd_axis_name`
    free = {name: n for name, n in mesh.shape.items() if name not in mesh.manual_axes + vmapped}
    batch, positions, heads = (_claim(free, axes, size) for (_, size), axes in wanted.items())
    cut = Cut(
        whole=problem, mesh=mesh, batch=batch, positions=positions, heads=heads, vmapped=vmapped
    )
    chosen, why, shards = None, None, cut.size(positions)
    if shards > 1:
        # Splitting keys that are known to be whole would only make us gather them again.
        of_keys = {*placement.axes_of(operands.k, mesh)[1], *mesh.auto_axes}
        keys_are_split = of_keys >= set(splits[1]) and problem.kv_len % shards == 0
        chosen, why = context.choose(cut.row, positions, shards, keys_are_split, strategy)
        # The devices that a sharded vmap has taken could not be made to agree on a branch.
        if (
            strategy is ContextStrategy.AUTO
            and not vmapped
            and (halos := context.halos_beside(chosen))
        ):
            why += f". Where key ranges reach at most {halos[-1].width} keys, they use halo"
            cut = dataclasses.replace(cut, halos=halos)
    return dataclasses.replace(cut, strategy=chosen, remarks=Remarks(why, _waste(free, wanted)))


def _waste(idle: dict[str, int], wanted: dict[tuple[str, int], Axes]) -> Objection | None:
    """`wanted` has the axes that should split each dimension, by its name and size."""
    reasons, fixes = [], []
    for axis, size in idle.items():
        if size == 1:
            continue
        for (name, length), axes in wanted.items():
            if axis in axes:
                reasons.append(f"the axis {axis!r} of {size} does not divide the {name}, {length}")
                fixes.append(f"make the {name} a multiple of the devices that split it")
                break
        else:
            reasons.append(f"the axis {axis!r} of {size} splits none of q's axes")
    if not reasons:
        return None
    other = "map the axis to q's batch, length or heads (with plain arrays, in `spec`)"
    return Objection(
        f"{math.prod(idle.values())} devices repeat the same work, as {' and '.join(reasons)}",
        ", or ".join(dict.fromkeys([*fixes, other])),
    )


def _claim(free: dict[str, int], wanted: Sequence[str], length: int) -> Axes:
    """Removes the axes that it returns from `free`, as an axis splits one dimension only."""
    claimed = []
    for axis in wanted:
        if axis in free and length % free[axis] == 0:
            length //= free.pop(axis)
            claimed.append(axis)
    return tuple(claimed)


def _check(spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> None:
    if not isinstance(spec, PartitionSpec):
        raise TypeError(f"spec must be a jax.sharding.PartitionSpec, got {spec!r}.")
    if any(placement.dimensions(spec, len(spec))[3:]):
        raise ValueError(f"spec may split only q's batch, length and heads, got {spec}.")
    for axis in (axis for axes in placement.dimensions(spec) for axis in axes):
        if not mesh.empty and axis not in mesh.axis_names:
            raise ValueError(f"spec names the axis {axis!r}, but the mesh has {mesh.axis_names}.")

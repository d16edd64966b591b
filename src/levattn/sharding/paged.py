"""Runs paged attention on a mesh. Each device takes some key heads, and the cache never moves."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from levattn.backends.runner import Runner
from levattn.problem import PagedProblem
from levattn.problem.paged import PagedOperands
from levattn.sharding import cutting, local, placement
from levattn.sharding.cutting import Axes


@dataclass(frozen=True)
class PagedCut:
    local: PagedProblem
    mesh: Mesh | AbstractMesh | None = None
    heads: Axes = ()


def cut_for(problem: PagedProblem, operands: PagedOperands, heads: Axes | None = None) -> PagedCut:
    """`heads` is the axes that split the cache's heads, if the caller knows them."""
    mesh = placement.mesh_of(operands.kv_pages)
    if placement.is_trivial(mesh):
        return PagedCut(problem)
    wanted = placement.axes_of(operands.kv_pages, mesh)[2] if heads is None else heads
    free = {name: size for name, size in mesh.shape.items() if name not in mesh.manual_axes}
    axes = cutting.claim(free, wanted, problem.kv_heads)
    if whole := [axis for axis in wanted if free.get(axis, 1) > 1 and heads is not None]:
        raise ValueError(
            f"The cache's heads are split over {tuple(wanted)}, but {whole[0]!r} does not divide "
            f"its {problem.kv_heads} key heads, so every call would gather the cache. "
            "Fix: split it over fewer devices"
        )
    kv_heads = problem.kv_heads // math.prod(mesh.shape[axis] for axis in axes)
    own = dataclasses.replace(problem, kv_heads=kv_heads, heads=kv_heads * problem.group)
    return PagedCut(own, mesh, axes)


def run(runner: Runner, cut: PagedCut, operands: PagedOperands) -> jax.Array:
    """[tokens, heads, size], with its heads split like the cache's."""
    operands = local.vary_alike(operands)
    if cut.mesh is None:
        return runner.attend_paged(cut.local, operands)
    return _run_sharded(runner, cut, operands)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_sharded(runner: Runner, cut: PagedCut, operands: PagedOperands) -> jax.Array:
    mesh, heads = cut.mesh, cut.heads
    assert mesh is not None
    specs: Any = jax.tree.map(lambda _: PartitionSpec(), operands)._replace(
        q=PartitionSpec(None, heads),
        kv_pages=PartitionSpec(None, None, heads),
        sinks=None if operands.sinks is None else PartitionSpec(heads),
    )
    if mesh.explicit_axes:
        operands = jax.tree.map(functools.partial(placement.reshard, mesh), operands, specs)
    return jax.shard_map(
        lambda own: runner.attend_paged(cut.local, local.vary_alike(own)),
        mesh=mesh,
        axis_names=frozenset(mesh.axis_names) - set(mesh.manual_axes),
        in_specs=(specs,),
        out_specs=specs.q,
    )(operands)

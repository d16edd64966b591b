"""Runs paged attention on a mesh. Each device takes some key heads, and the cache never moves."""

import dataclasses
import functools
import math
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from levattn.backends.nested_jvp import with_jvp
from levattn.backends.runner import Runner, refuse_derivative
from levattn.objection import Objection
from levattn.problem import PagedProblem
from levattn.problem.paged import PagedOperands
from levattn.sharding import placement
from levattn.sharding.cut import Cut


class PagedCut(Cut):
    @property
    def local(self) -> PagedProblem:
        return _share(self.whole, self.size(self.heads))

    def specs(self, operands: PagedOperands) -> PagedOperands:
        return jax.tree.map(lambda _: PartitionSpec(), operands)._replace(
            q=PartitionSpec(None, self.heads),
            kv_pages=PartitionSpec(None, None, self.heads),
            sinks=None if operands.sinks is None else PartitionSpec(self.heads),
        )

    def attend(self, runner: Runner, operands: PagedOperands) -> jax.Array:
        if not self.left_to_xla:
            return runner.attend(self.local, operands)
        attend = functools.partial(_like_the_cache, runner, self.whole)
        if self.mesh and self.mesh.explicit_axes:
            attend = jax.sharding.auto_axes(attend, out_sharding=self.specs(operands).q)
        return attend(operands)


def cut_for(
    problem: PagedProblem, operands: PagedOperands, spec: PartitionSpec | None, _strategy: object
) -> PagedCut:
    """`spec` is the cache's sharding, if the caller knows it."""
    cache, mesh = operands.kv_pages, placement.mesh_of(operands.kv_pages)
    if placement.is_trivial(mesh):
        return PagedCut(whole=problem)
    splits = placement.dimensions(placement.spec_of(cache) if spec is None else spec, 4)
    if spec is None and isinstance(cache, jax.core.Tracer):  # only XLA knows about its Auto axes
        if not mesh.manual_axes and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return PagedCut(whole=problem, mesh=mesh, heads=splits[2], left_to_xla=mesh.axis_names)
        splits[2] = placement.axes_of(cache, mesh)[2]  # inside a `shard_map` it cannot be asked
    splits = [tuple(axis for axis in axes if axis not in mesh.manual_axes) for axes in splits]
    counts = [math.prod(mesh.shape[axis] for axis in axes) for axes in splits]
    if objection := _against(problem, counts):
        return PagedCut(whole=problem, objections=(objection,))
    return PagedCut(whole=problem, mesh=mesh, heads=splits[2])


def _against(problem: PagedProblem, counts: list[int]) -> Objection | None:
    """`counts` is the number of parts into which each of the cache's axes is split."""
    if math.prod(counts) == counts[2] and problem.kv_heads % counts[2] == 0:
        return None
    return Objection(
        f"would gather the cache in every call: it has {problem.kv_heads} key heads, and its "
        f"[pages, slots, heads, size] are split into {counts} parts",
        "split only its heads, over a number of devices that divides the key heads",
    )


def _share(problem: PagedProblem, parts: int) -> PagedProblem:
    return dataclasses.replace(
        problem, kv_heads=problem.kv_heads // parts, heads=problem.heads // parts
    )


def _like_the_cache(runner: Runner, problem: PagedProblem, operands: PagedOperands) -> jax.Array:
    """Cuts the call while XLA partitions the program, which is when the cache's sharding shows.

    Whatever has heads gets the cache's four axes, so that one sharding suits them all.
    """

    def attend(own: PagedOperands) -> jax.Array:
        share = _share(problem, problem.heads // own.q.shape[2])
        plain = own._replace(q=own.q[0], sinks=jax.tree.map(lambda x: x.ravel(), own.sinks))
        with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):  # XLA has done the cutting
            return runner.attend(share, plain)[None]

    def partition(mesh: Mesh, arguments: tuple[Any], _result: Any) -> Any:
        cache = arguments[0].kv_pages
        parts = zip(cache.shape, cache.sharding.shard_shape(cache.shape), strict=True)
        if objection := _against(problem, [whole // part for whole, part in parts]):
            raise ValueError(f"levattn.paged_attention {objection}")
        whole = NamedSharding(mesh, PartitionSpec())
        wanted = jax.tree.map(lambda x: cache.sharding if x.ndim == 4 else whole, arguments)
        return mesh, attend, cache.sharding, wanted

    def rule(_mesh: Mesh, types: list[Any], _results: Any) -> str:
        """No two operands share a factor, so that none can impose its sharding on the cache."""
        names = [" ".join(f"x{i}_{j}" for j in range(x.rank)) for i, x in enumerate(types)]
        return f"{', '.join(names)} -> {names[0]}"

    split = custom_partitioning(attend)
    split.def_partition(partition, sharding_rule=rule)
    sinks = jax.tree.map(lambda x: x.reshape(1, 1, -1, 1), operands.sinks)
    each = with_jvp(jax.custom_batching.sequential_vmap(lambda own: split(own)), refuse_derivative)
    return each(operands._replace(q=operands.q[None], sinks=sinks))[0]

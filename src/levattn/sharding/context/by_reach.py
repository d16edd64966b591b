"""For key ranges, whose reach shows only at run time: a halo where one will do.

One program holds halos of a few widths and the general strategy, so a scan can serve layers with
and without a window. Every device takes the same branch, as a collective needs them all.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends import varying
from levattn.backends.contract import Saved
from levattn.backends.derivatives import Passes, Steps
from levattn.backends.reference.tiling import in_any_example
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result
from levattn.sharding.context.halo import Halo
from levattn.sharding.context.rounds import InRounds
from levattn.sharding.context.strategy import Strategy


@dataclass(frozen=True)
class ByReach(Passes):
    halos: tuple[Halo, ...]
    """From the narrowest."""
    general: Strategy
    devices: tuple[str, ...]
    """The mesh axes of all that run the program, not only the row's shards."""

    def forward(self, steps: Steps, operands: Operands) -> Saved:
        branches = [functools.partial(way.forward, steps, operands) for way in self._ways]
        shapes = _Shapes(tuple(jax.eval_shape(branch).stats for branch in branches))

        def pooled(branch: Callable[[], Saved]) -> Saved:
            result, stats = branch()
            return Saved(result, shapes.pack(stats, operands.q))

        index = self._branch(operands)
        result, pool = lax.switch(index, [functools.partial(pooled, b) for b in branches])
        return Saved(result, (index, pool, shapes))

    def backward(
        self,
        steps: Steps,
        operands: Operands,
        saved: Saved,
        cotangent: Result,
        wanted: frozenset[str],
    ) -> Gradients:
        index, pool, shapes = saved.stats

        def branch(number: int) -> Gradients:
            own = Saved(saved.result, shapes.unpack(pool, number))
            return self._ways[number].backward(steps, operands, own, cotangent, wanted)

        # Under vmap the saved index has been repeated for each example.
        index = self._count([index > n for n in range(len(self.halos))])
        return lax.switch(index, [functools.partial(branch, n) for n in range(len(self._ways))])

    @property
    def _ways(self) -> list[InRounds]:
        strategies = (*self.halos, self.general)
        own = {"is_differentiated": self.is_differentiated, "needs_output": self.needs_output}
        return [InRounds(each, **own) for each in strategies]

    def _branch(self, operands: Operands) -> jax.Array:
        """It asks how far a query looks, and not only past its shard: a halo balances no work."""
        begins, ends, length = operands.span_begins, operands.span_ends, self.general.own_length
        queries = (self.general.index * length + jnp.arange(length, dtype=jnp.int32))[None]
        reach = jnp.where(begins < ends, jnp.maximum(queries - begins, ends - 1 - queries), 0).max()
        index = self._count([reach > halo.reach[0] for halo in self.halos])
        return lax.pmax(varying.over(index, self.devices), self.devices)

    @staticmethod
    def _count(flags: Sequence[jax.Array]) -> jax.Array:
        return jnp.stack([in_any_example(flag[None]) for flag in flags]).sum(dtype=jnp.int32)


@jax.tree_util.register_static
class _Shapes:
    """Of each branch's stats. All share one pool of flat arrays, as some are the output's size."""

    def __init__(self, branches: tuple[Any, ...]) -> None:
        self._structures = tuple(map(jax.tree.structure, branches))
        self._leaves = tuple(
            tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(each))
            for each in branches
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Shapes) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self._leaves)

    def pack(self, stats: Any, like: jax.Array) -> dict[Any, jax.Array]:
        own = dict(zip(_slots(jax.tree.leaves(stats)), jax.tree.leaves(stats), strict=True))
        every = {slot for leaves in self._leaves for slot in _slots(leaves)}
        flat = {s: own[s].ravel() if s in own else jnp.zeros(s[0], s[1]) for s in sorted(every)}
        return {slot: varying.like(x, like) for slot, x in flat.items()}

    def unpack(self, pool: dict[Any, jax.Array], branch: int) -> Any:
        leaves = self._leaves[branch]
        found = [
            pool[slot].reshape(x.shape) for slot, x in zip(_slots(leaves), leaves, strict=True)
        ]
        return jax.tree.unflatten(self._structures[branch], found)


def _slots(leaves: Sequence[Any]) -> list[tuple[int, str, int]]:
    """For each: its size, its dtype, and how many like it come before it."""
    seen: collections.Counter[tuple[int, str]] = collections.Counter()
    slots = []
    for x in leaves:
        slots.append((*(kind := (x.size, x.dtype.name)), seen[kind]))
        seen[kind] += 1
    return slots

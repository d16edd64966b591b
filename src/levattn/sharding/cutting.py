"""How a call is cut over a mesh, and what one device is left with. Pure."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.sharding import AbstractMesh, Mesh

from levattn.objection import NO_REMARKS, Objection, Remarks
from levattn.problem import Problem
from levattn.request import ContextStrategy
from levattn.sharding import context
from levattn.sharding.context.strategy import Strategy

Axes = tuple[str, ...]
"""The mesh axes that one dimension is split over, outermost first."""


@dataclass(frozen=True, kw_only=True)
class Cut:
    whole: Problem
    mesh: Mesh | AbstractMesh | None = None
    """None when there is nothing to cut, and no `shard_map` is needed."""
    batch: Axes = ()
    positions: Axes = ()
    heads: Axes = ()
    vmapped: Axes = ()
    """Axes that an enclosing `vmap` has taken for its own dimension."""
    strategy: Strategy | None = None
    """Set when several devices split the length."""
    remarks: Remarks = NO_REMARKS

    def size(self, axes: Axes) -> int:
        return 1 if self.mesh is None else math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def kv_positions(self) -> Axes:
        """`positions` if keys and values arrive split like queries, else empty."""
        return self.positions if self.strategy and self.strategy.keys_are_split else ()

    @property
    def kv_heads(self) -> Axes:
        """The leading axes of `heads` that the key heads suffice for. The others share them."""
        count = len(self.heads)
        while self.whole.kv_heads % self.size(self.heads[:count]):
            count -= 1
        return self.heads[:count]

    @property
    def row(self) -> Problem:
        """The whole length of a device's examples and heads."""
        whole = self.whole
        heads = whole.heads // self.size(self.heads)
        return dataclasses.replace(
            whole,
            batch=whole.batch // self.size(self.batch),
            heads=heads,
            kv_heads=heads // math.gcd(heads, whole.group),
            mask_per_head=whole.mask_per_head and heads > 1,
        )

    @property
    def local(self) -> Problem:
        """What a backend is asked for."""
        return self.row if self.strategy is None else self.strategy.call


def over(
    problem: Problem,
    mesh: Mesh | AbstractMesh,
    *,
    batch: Sequence[str] = (),
    positions: Sequence[str] = (),
    heads: Sequence[str] = (),
    keys_are_split: bool = True,
    vmapped: Axes = (),
    strategy: ContextStrategy = ContextStrategy.AUTO,
) -> Cut:
    """A cut with as many of the wanted axes as divide their dimension. The rest replicate."""
    taken = mesh.manual_axes + vmapped
    free = {name: size for name, size in mesh.shape.items() if name not in taken}
    cut = Cut(
        whole=problem,
        mesh=mesh,
        batch=claim(free, batch, problem.batch),
        positions=claim(free, positions, problem.q_len),
        heads=claim(free, heads, problem.heads),
        vmapped=vmapped,
    )
    wanted = {
        ("batch", problem.batch): batch,
        ("length", problem.q_len): positions,
        ("heads", problem.heads): heads,
    }
    waste, shards = _waste(free, wanted), cut.size(cut.positions)
    if shards == 1:
        return dataclasses.replace(cut, remarks=Remarks(waste=waste))
    keys_are_split &= problem.kv_len % shards == 0
    chosen, why = context.choose(cut.row, cut.positions, shards, keys_are_split, strategy)
    return dataclasses.replace(cut, strategy=chosen, remarks=Remarks(why, waste))


def _waste(idle: dict[str, int], wanted: dict[tuple[str, int], Sequence[str]]) -> Objection | None:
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


def claim(free: dict[str, int], wanted: Sequence[str], length: int) -> Axes:
    """Removes the axes that it returns from `free`, as an axis splits one dimension only."""
    claimed = []
    for axis in wanted:
        if axis in free and length % free[axis] == 0:
            length //= free.pop(axis)
            claimed.append(axis)
    return tuple(claimed)

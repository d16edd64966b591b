"""How a call is cut over a mesh, and what one device does with its share."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from levattn.backends.runner import Runner
from levattn.objection import NO_REMARKS, Objection, Remarks
from levattn.problem.operands import DECLARATIONS
from levattn.sharding.context.by_reach import ByReach
from levattn.sharding.context.halo import Halo
from levattn.sharding.context.rounds import InRounds
from levattn.sharding.context.strategy import Strategy
from levattn.sharding.placement import Axes


@dataclass(frozen=True, kw_only=True)
class Cut:
    """That of dense attention. Paged attention overrides the last three members."""

    whole: Any
    mesh: Mesh | AbstractMesh | None = None
    """None when there is nothing to cut, and no `shard_map` is needed."""
    batch: Axes = ()
    positions: Axes = ()
    heads: Axes = ()
    vmapped: Axes = ()
    """Axes that an enclosing `vmap` has taken for its own dimension."""
    left_to_xla: Axes = ()
    """Axes that the `shard_map` leaves alone."""
    strategy: Strategy | None = None
    """Set when several devices split the length."""
    halos: tuple[Halo, ...] = ()
    """To take in its place, if the spans prove short enough at run time."""
    remarks: Remarks = NO_REMARKS
    objections: tuple[Objection, ...] = ()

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
    def row(self) -> Any:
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
    def local(self) -> Any:
        """What a backend is asked for."""
        return self.row if self.strategy is None else self.strategy.call

    def specs(self, operands: Any) -> Any:
        """A partition spec for each operand."""
        splits = {
            "batch": self.batch,
            "query": self.positions,
            "key": self.kv_positions,
            "every_key": (),
            "head": self.heads,
            "kv_head": self.kv_heads,
        }

        def spec(name: str, x: jax.Array) -> PartitionSpec:
            # A mask or a bias is not split where it broadcasts.
            pairs = zip(map(splits.__getitem__, DECLARATIONS[name].axes), x.shape, strict=False)
            return PartitionSpec(*(axes if size >= self.size(axes) else () for axes, size in pairs))

        return operands._replace(**{name: spec(name, x) for name, x in operands.present().items()})

    def attend(self, runner: Runner, operands: Any) -> Any:
        """The result for this device's block of q."""
        row, sharing = self.row, self.heads[len(self.kv_heads) :]
        if self.size(sharing) > 1 and operands.k.shape[2] > 1:  # keep the key heads that it reads
            first = jax.lax.axis_index(sharing) * row.heads
            wanted = (first + jnp.arange(row.kv_heads) * row.group) // self.whole.group
            k, v = (jnp.take(x, wanted, axis=2, mode="clip") for x in (operands.k, operands.v))
            operands = operands._replace(k=k, v=v)
        if self.strategy is None:
            return runner.attend(self.local, operands)
        devices = jax.sharding.get_abstract_mesh().manual_axes
        by_reach = ByReach(self.halos, self.strategy, devices)
        return runner.attend(
            self.local, operands, by_reach if self.halos else InRounds(self.strategy)
        )

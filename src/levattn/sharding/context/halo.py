"""Under a window, each shard keeps its queries and fetches only the keys that they can reach."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax

from levattn.objection import Objection
from levattn.problem import Problem, positions
from levattn.problem.operands import Operands
from levattn.request import ContextStrategy
from levattn.sharding.context.strategy import Strategy, axis_of


@dataclass(frozen=True)
class Halo(Strategy):
    width: int | None = None
    """Stands in for a window, once the spans have proved at run time to reach no further."""
    turns: int = 1
    """Its `rounds`. Beside a strategy that takes several, one would set the peak of memory."""

    name = ContextStrategy.HALO

    def objection(self) -> Objection | None:
        p = self.row
        if self.width is None and p.window is None and p.bidirectional_window is None:
            return Objection("the call has no window that is known at trace time")
        if self.width is None and p.shifted:
            return Objection("a causal offset moves the window by an unknown distance")
        if p.q_len != p.kv_len:
            return Objection(f"the {p.kv_len} keys are not those of the {p.q_len} queries")
        if not self.keys_are_split:
            return Objection("the keys are not split like the queries")
        return None

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a shard needs from before its block, and from after it."""
        p = self.row
        others = p.q_len - self.own_length
        if self.width is not None:
            return self.width, 0 if p.causal and not p.shifted else self.width
        radius = others if p.bidirectional_window is None else min(p.bidirectional_window, others)
        if p.window is not None:
            return min(p.window - 1, radius), 0
        return radius, 0 if p.causal else radius

    @property
    def rounds(self) -> int:
        return self.turns

    @property
    def call(self) -> Problem:
        return self.piece(
            q_len=self.own_length,
            kv_len=self.own_length + sum(self.reach),
            heads=self.row.heads // self.rounds,
            kv_heads=self.row.kv_heads // self.rounds,
            shifted=True,
        )

    def send(self, name: str, x: jax.Array) -> list[jax.Array]:
        before, after = self.reach
        if (axis := axis_of(name, "key")) is not None:
            parts = [*self._fetch(x, axis, before, 1)[::-1], x, *self._fetch(x, axis, after, -1)]
            return [jnp.concatenate(parts, axis)]
        if (axis := axis_of(name, "every_key")) is not None and x.shape[axis] > 1:
            padded = jnp.pad(x, [self.reach if i == axis else (0, 0) for i in range(x.ndim)])
            start = self.index * self.own_length
            return [lax.dynamic_slice_in_dim(padded, start, self.call.kv_len, axis)]
        return [x]

    def place(self, calls: list[Operands]) -> list[Operands]:
        start = self.index * self.own_length
        return [
            positions.from_key(start - self.reach[0], positions.from_query(start, call))
            for call in calls
        ]

    def _fetch(self, x: jax.Array, axis: int, count: int, side: int) -> list[jax.Array]:
        """`count` keys from earlier shards (side 1) or later ones (-1), nearest shard first.

        Past an end of the row they are zeros, which no span reaches.
        """
        parts, length = [], self.own_length
        for distance, have in enumerate(range(0, count, length), start=1):
            size = min(count - have, length)
            first = length - size if side == 1 else 0
            moves = [(shard, shard + side * distance) for shard in range(self.shards)]
            moves = [move for move in moves if 0 <= move[1] < self.shards]
            parts.append(self.move(lax.slice_in_dim(x, first, first + size, axis=axis), moves))
        return parts

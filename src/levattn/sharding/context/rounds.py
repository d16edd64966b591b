"""Runs a backend's passes under a strategy, a few key heads at a time.

Left to JAX, backward would keep every array that forward had gathered. Here each pass sends for
what it needs, and drops it before the next round.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends.contract import Saved
from levattn.backends.derivatives import Passes, Steps
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result
from levattn.sharding.context.strategy import Strategy, axis_of

Named = dict[str, jax.Array]
"""Operands or their gradients by name, with `out` and `lse`, which lie like q."""
Share = Callable[[str, jax.Array], jax.Array]
"""Cuts the heads of the current round out of an operand."""


@dataclass(frozen=True)
class InRounds(Passes):
    strategy: Strategy

    def forward(self, steps: Steps, operands: Operands) -> Saved:
        step = steps(self.strategy.call)

        def one_round(share: Share, _: None) -> tuple[Named, Any]:
            own = _map(share, operands)
            saved = [step(call) for call in self.calls(own)]
            parts = [each.result for each in saved]
            result = jax.tree.map(
                lambda x, *parts: self._collect("q", x, parts), self._blank(own.q), *parts
            )
            return _present(result), [each.stats for each in saved]

        result, stats = self._repeat(one_round, _present(self._blank(operands.q)), None)
        return Saved(Result(**result), stats)

    def backward(
        self,
        steps: Steps,
        operands: Operands,
        saved: Saved,
        cotangent: Result,
        wanted: frozenset[str],
    ) -> Gradients:
        step = steps(self.strategy.call)

        def one_round(share: Share, stats: Any) -> tuple[Named, None]:
            own = _map(share, operands)
            leaves, structure = jax.tree.flatten((saved.result, cotangent))
            sent = zip(*(self.strategy.send("q", share("q", x)) for x in leaves), strict=True)
            found = []
            for call, its_stats, its_leaves in zip(self.calls(own), stats, sent, strict=True):
                result, its_cotangent = jax.tree.unflatten(structure, its_leaves)
                found.append(step(call, Saved(result, its_stats), its_cotangent))
            parts = {name: [each[name] for each in found] for name in zeros}
            return {n: self._collect(n, getattr(own, n), x) for n, x in parts.items()}, None

        # A set's order differs between processes, and all must send in the same order.
        zeros = {name: jnp.zeros_like(getattr(operands, name)) for name in sorted(wanted)}
        return self._repeat(one_round, zeros, saved.stats)[0]

    def calls(self, own: Operands) -> list[Operands]:
        """What the backend gets, from a round's share of this shard's operands."""
        sent = {name: self.strategy.send(name, x) for name, x in own.present().items()}
        each = zip(*sent.values(), strict=True)
        return self.strategy.place([own._replace(**dict(zip(sent, x, strict=True))) for x in each])

    def _collect(self, name: str, like: jax.Array, parts: Any) -> jax.Array:
        """Sends the parts back the way that the operand came, and sums those that meet."""
        dtype = _wide(like) if self.strategy.shares(name) else like.dtype
        back = jax.linear_transpose(functools.partial(self.strategy.send, name), like.astype(dtype))
        return back([part.astype(dtype) for part in parts])[0]

    def _blank(self, q: jax.Array) -> Result:
        p = self.strategy.row
        lse = jnp.zeros_like(q, jnp.float32, q.shape[:3]) if p.return_lse else None
        return Result(jnp.zeros_like(q, shape=(*q.shape[:3], p.value_size)), lse)

    def _repeat(self, one_round: Callable[..., Any], zeros: Named, stats: Any) -> tuple[Named, Any]:
        """Fills `zeros` with what the rounds give. They take and give stats, stacked by round."""
        count = self.strategy.rounds
        if count == 1:
            found, stats = one_round(lambda _, x: x, stats)
            return {name: x.astype(zeros[name].dtype) for name, x in found.items()}, stats

        def body(totals: Named, turn: tuple[jax.Array, Any]) -> tuple[Named, Any]:
            index, stats = turn
            found, stats = one_round(functools.partial(_heads_of_round, index, count), stats)
            return {name: _put(index, name, totals[name], x) for name, x in found.items()}, stats

        # What all heads share is summed over the rounds.
        totals = {n: x.astype(_wide(x)) if _heads(n, x) is None else x for n, x in zeros.items()}
        totals, stats = lax.scan(body, totals, (jnp.arange(count, dtype=jnp.int32), stats))
        return {name: x.astype(zeros[name].dtype) for name, x in totals.items()}, stats


def _heads(name: str, x: jax.Array) -> int | None:
    """The axis along which the rounds differ."""
    axis = axis_of("q" if name in Result._fields else name, "head", "kv_head")
    return None if axis is None or x.shape[axis] == 1 else axis


def _heads_of_round(index: jax.Array, count: int, name: str, x: jax.Array) -> jax.Array:
    if (axis := _heads(name, x)) is None:
        return x
    size = x.shape[axis] // count
    return lax.dynamic_slice_in_dim(x, index * size, size, axis)


def _put(index: jax.Array, name: str, total: jax.Array, x: jax.Array) -> jax.Array:
    if (axis := _heads(name, total)) is None:
        return total + x
    return lax.dynamic_update_slice_in_dim(
        total, x.astype(total.dtype), index * x.shape[axis], axis
    )


def _wide(x: jax.Array) -> jnp.dtype:
    return x.dtype if x.dtype.itemsize > 2 else jnp.dtype(jnp.float32)


def _map(function: Share, operands: Operands) -> Operands:
    return operands._replace(**{name: function(name, x) for name, x in operands.present().items()})


def _present(result: Result) -> Named:
    return {name: x for name, x in result._asdict().items() if x is not None}

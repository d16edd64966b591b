"""Runs a backend's passes under a strategy, a few heads at a time.

Left to JAX, backward would keep every array that forward had gathered. Here each pass sends for
what it needs, and drops it after its round. XLA may still merge a send that the two passes have in
common, such as that of keys which all rounds share.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends import remainder
from levattn.backends.contract import Saved
from levattn.backends.derivatives import Passes, Steps
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result
from levattn.sharding.context.relay import Named, Relay, Sent
from levattn.sharding.context.strategy import Strategy


@dataclass(frozen=True)
class InRounds(Passes):
    strategy: Strategy

    def forward(self, steps: Steps, operands: Operands) -> Saved:
        step, p, q = self._step(steps), self.strategy.row, operands.q

        def work(sent: Sent, _: None) -> tuple[Sent, Any]:
            saved = [step(call) for call in self.calls(sent)]
            return _by_name([_named(each.result) for each in saved]), [x.stats for x in saved]

        lse = jnp.zeros_like(q, jnp.float32, q.shape[:3]) if p.return_lse else None
        zeros = _named(Result(jnp.zeros_like(q, shape=(*q.shape[:3], p.value_size)), lse))
        result, stats = Relay(self.strategy, operands.present(), zeros, work, self._overlaps).run(
            None
        )
        return Saved(Result(**result), stats)

    def backward(
        self,
        steps: Steps,
        operands: Operands,
        saved: Saved,
        cotangent: Result,
        wanted: frozenset[str],
    ) -> Gradients:
        step = self._step(steps)

        def work(sent: Sent, stats: Any) -> tuple[Sent, None]:
            def result(index: int, prefix: str = "") -> Result:
                parts: Any = (sent.get(prefix + name) for name in Result._fields)
                return Result(*(x and x[index] for x in parts))

            calls = enumerate(self.calls(sent))
            found = [step(call, Saved(result(i), stats[i]), result(i, "d_")) for i, call in calls]
            return _by_name(found), None

        if self.strategy.hides_traffic and not self.needs_output:  # then it need not travel
            given = _named(_with_delta(cotangent, saved.result.out), "d_")
        else:
            given = _named(saved.result) | _named(cotangent, "d_")
        # A set's order differs between processes, and all must send in the same order.
        zeros = {name: jnp.zeros_like(getattr(operands, name)) for name in sorted(wanted)}
        relay = Relay(self.strategy, operands.present() | given, zeros, work, self._overlaps)
        return relay.run(saved.stats)[0]

    def calls(self, sent: Sent) -> list[Operands]:
        """What the backend gets in a round."""
        names = [name for name in Operands._fields if name in sent]
        each = zip(*(sent[name] for name in names), strict=True)
        return self.strategy.place([Operands(**dict(zip(names, x, strict=True))) for x in each])

    @property
    def _overlaps(self) -> bool:
        own = self.strategy
        return own.rounds > 1 and own.hides_traffic and not self.is_differentiated

    def _step(self, steps: Steps) -> Callable[..., Any]:
        return steps(dataclasses.replace(self.strategy.call, beside_traffic=self._overlaps))


def _with_delta(cotangent: Result, out: jax.Array) -> Result:
    """XLA for GPUs would fuse the sum with its packing, and take four times as long."""
    d_lse = remainder.into_cotangent(cotangent, out).lse
    apart = lax.platform_dependent(d_lse, cuda=lax.optimization_barrier, default=lambda x: x)
    return Result(cotangent.out, apart)


def _named(result: Result, prefix: str = "") -> Named:
    return {prefix + name: x for name, x in result._asdict().items() if x is not None}


def _by_name(calls: list[dict[str, jax.Array]]) -> Sent:
    return {name: [call[name] for call in calls] for name in sorted(calls[0])}

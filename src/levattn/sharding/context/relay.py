"""The loop over one pass's rounds, which hides their traffic behind their work.

While the backend works on a round, one group of all-to-alls brings the next round's inputs and
takes the last round's results home. XLA runs only a single collective, or group, beside a kernel.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from levattn.problem.operands import DECLARATIONS
from levattn.sharding.context.strategy import Strategy

Named = dict[str, jax.Array]
"""A shard's own arrays. One that is no operand, such as the output, lies like q."""
Sent = dict[str, list[jax.Array]]
"""The same as the backend has them, for each call of a round."""
Work = Callable[[Sent, Any], tuple[Sent, Any]]

_LONG = 10**8
"""Nanoseconds. XLA takes a custom call for too short to hide anything, unless it is told a time."""


class _State(NamedTuple):
    """Between two rounds."""

    number: jax.Array
    """Of the second."""
    arrived: Named
    """Its inputs, as `Strategy.unpack` takes them."""
    leaving: Named
    """The first one's results, in the same form."""
    filled: Named
    """The results of which each round gives a part."""
    sums: Sent
    """Those to which each round adds. They go home once, at the end."""


class Relay:
    """Fills `zeros` with what `work(a round's arrays, its stats)` gives beside its new stats.

    Without `overlaps` each round sends for itself, in a form that JAX can differentiate.
    """

    def __init__(
        self, strategy: Strategy, given: Named, zeros: Named, work: Work, overlaps: bool
    ) -> None:
        self._strategy, self._zeros, self._work, self._overlaps = strategy, zeros, work, overlaps
        self._cut = {name: x for name, x in given.items() if self._is_cut(name, x)}
        self._held = {n: strategy.send(_kind(n), x) for n, x in given.items() if n not in self._cut}

    def run(self, stats: Any) -> tuple[Named, Any]:
        """`stats` is None, or what another pass's run gave."""
        count, zeros = self._strategy.rounds, self._zeros
        if count == 1:
            parts, stats = self._work(self._held, stats)
            return {name: self._collect(name, x, parts[name]) for name, x in zeros.items()}, stats

        filled = {name: x for name, x in zeros.items() if self._is_cut(name, x)}
        sums = {
            name: [jnp.zeros_like(x, _wide(x)) for x in self._held[name]]
            for name in zeros
            if name not in filled
        }
        start = jnp.int32(0)
        state = _State(start, self._swap(self._parcels(start)), {}, filled, sums)
        if self._overlaps:
            state, stats = self._overlapping_turns(state, stats)
        else:
            state, stats = lax.scan(self._turn, state, stats, count)
        found = self._take_in(state.filled, state.number - 1, self._swap(state.leaving))
        return found | {n: self._collect(n, zeros[n], x) for n, x in state.sums.items()}, stats

    def _overlapping_turns(self, state: _State, stats: Any) -> tuple[_State, Any]:
        """As a scan of the turns, but unrolled: in a loop XLA runs no group beside a kernel."""
        count, found = self._strategy.rounds, []
        for number in range(count):
            own = jax.tree.map(operator.itemgetter(number), stats)
            state, new = self._turn(self._fenced(state), own, is_last=number == count - 1)
            found.append(new)
        return state, jax.tree.map(lambda *each: jnp.stack(each), *found)

    def _fenced(self, state: _State) -> _State:
        """An array that several shards share travels as a copy for each. Left alone, XLA would make
        all rounds' copies at the start, and sum their gradients only at the end."""

        def shared(arrays: Named) -> Named:
            return {n: x for n, x in arrays.items() if self._strategy.shares(_kind(n))}

        fenced = shared(self._cut), shared(state.filled), state.arrived
        cut, filled, arrived = lax.optimization_barrier(fenced)
        self._cut |= cut
        return state._replace(filled=state.filled | filled, arrived=arrived)

    def _turn(self, state: _State, stats: Any, is_last: bool = False) -> tuple[_State, Any]:
        own = self._strategy
        sent = {
            name: own.unpack(_kind(name), state.arrived[name])
            if name in state.arrived
            else own.send(_kind(name), self._share(state.number, name, x))
            for name, x in self._cut.items()
        }
        parcels = {} if is_last else self._parcels(state.number + 1), state.leaving
        (arrived, returned), (found, stats) = self._beside(parcels, self._held | sent, stats)

        filled, leaving = self._take_in(state.filled, state.number - 1, returned), {}
        for name, total in filled.items():
            like = self._travelling(name, self._share(state.number, name, total))
            if (parcel := self._pack(name, like)) is None:
                filled[name] = self._put(
                    state.number, name, total, self._collect(name, like, found[name])
                )
            else:
                leaving[name] = _back(own.unpack, name, parcel, found[name])
        sums = jax.tree.map(
            lambda x, y: x + y.astype(x.dtype), state.sums, {n: found[n] for n in state.sums}
        )
        return _State(state.number + 1, arrived, leaving, filled, sums), stats

    def _beside[T](self, parcels: T, *inputs: Any) -> tuple[T, tuple[Sent, Any]]:
        """Swaps the parcels during a round's work. The barriers leave XLA no other order."""
        if not jax.tree.leaves(parcels):
            return parcels, self._work(*inputs)
        flat, inputs = lax.optimization_barrier((_flat(parcels), inputs))
        with set_xla_metadata(latency_metadata=_LONG):
            done = self._work(*inputs)
        flat, done = lax.optimization_barrier((self._strategy.swap_together(flat), done))
        return _shaped_like(parcels, flat), done

    def _parcels(self, index: jax.Array) -> Named:
        packed = {n: self._pack(n, self._share(index, n, x)) for n, x in self._cut.items()}
        return {name: x for name, x in packed.items() if x is not None}

    def _take_in(self, filled: Named, index: jax.Array, returned: Named) -> Named:
        filled = dict(filled)
        for name, parcel in returned.items():
            like = self._travelling(name, self._share(index, name, filled[name]))
            part = _back(self._strategy.pack, name, like, parcel)
            filled[name] = self._put(index, name, filled[name], part)
        return filled

    def _collect(self, name: str, like: jax.Array, parts: list[jax.Array]) -> jax.Array:
        """Sends the parts back the way that the operand came, and sums those that meet."""
        return _back(self._strategy.send, name, self._travelling(name, like), parts).astype(
            like.dtype
        )

    def _travelling(self, name: str, x: jax.Array) -> jax.Array:
        return x.astype(_wide(x)) if self._strategy.shares(_kind(name)) else x

    def _pack(self, name: str, x: jax.Array) -> jax.Array | None:
        return self._strategy.pack(_kind(name), x) if self._overlaps else None

    def _swap[T](self, parcels: T) -> T:
        if not jax.tree.leaves(parcels):
            return parcels
        return _shaped_like(parcels, self._strategy.swap_together(_flat(parcels)))

    def _is_cut(self, name: str, x: jax.Array) -> bool:
        return self._strategy.round_axis(_kind(name), x) is not None

    def _by_round(self, name: str, x: jax.Array) -> tuple[jax.Array, int]:
        """A matrix with some columns for each round, and how many. Given more axes, XLA would
        transpose the whole array."""
        own, axis = self._strategy, self._strategy.round_axis(_kind(name), x)
        matrix = x.reshape(math.prod(x.shape[:axis]) * own.groups, -1)
        return matrix, matrix.shape[1] // own.rounds

    def _share(self, index: jax.Array, name: str, x: jax.Array) -> jax.Array:
        (matrix, width), axis = self._by_round(name, x), self._strategy.round_axis(_kind(name), x)
        shape = [-1 if each == axis else size for each, size in enumerate(x.shape)]
        return lax.dynamic_slice_in_dim(matrix, index * width, width, 1).reshape(shape)

    def _put(self, index: jax.Array, name: str, total: jax.Array, x: jax.Array) -> jax.Array:
        matrix, width = self._by_round(name, total)
        x = x.astype(total.dtype).reshape(-1, width)
        return lax.dynamic_update_slice_in_dim(matrix, x, index * width, 1).reshape(total.shape)


def _flat[T](parcels: T) -> T:
    """Given more axes, XLA may choose a layout that costs a transpose on each side."""
    return jax.tree.map(lambda x: x.reshape(len(x), -1), parcels)


def _shaped_like[T](parcels: T, flat: T) -> T:
    return jax.tree.map(lambda like, x: x.reshape(like.shape), parcels, flat)


def _back(way: Callable[..., Any], name: str, like: jax.Array, parts: Any) -> jax.Array:
    transpose = jax.linear_transpose(functools.partial(way, _kind(name)), like)
    return transpose(jax.tree.map(lambda x: x.astype(like.dtype), parts))[0]


def _kind(name: str) -> str:
    return name if name in DECLARATIONS else "q"


def _wide(x: jax.Array) -> jnp.dtype:
    return x.dtype if x.dtype.itemsize > 2 else jnp.dtype(jnp.float32)

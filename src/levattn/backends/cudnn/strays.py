"""Mends the packed route's results for the tokens whose id comes back, as padding's often does.

That route takes each run of an id for a document. Strays meet no other token, so they are served
as a short call of their own, or with all the others if they are many. Sorted by id, they suit the
packed route again. But a window counts positions, so then the reference serves the short call. What
is left goes in with a dense mask if that is small enough, and otherwise to the reference.
"""

import dataclasses
from collections.abc import Callable, Set
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from levattn.backends import detour, orders
from levattn.backends.contract import Saved
from levattn.backends.cudnn import dense, needs, packed, passes
from levattn.backends.cudnn.graph import LENGTH_STEP, round_up
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result

_SHARE = 16
"""There is room for one stray in this many tokens of a row."""
_SHORT = 512
"""On rows up to this, a second call would save little, and slow every compile."""

Take = Callable[[Any], Any]
"""Cuts a call's tokens out of each array in a tree."""
Serve = Callable[[Problem, Operands, Take], Any]


class _Servers(NamedTuple):
    packed: Serve
    dense: Serve
    reference: Serve


def needs_mending(problem: Problem, machine: Environment, operands: Operands) -> jax.Array:
    ids: Any = operands.q_ids
    misfits = packed.misfits(operands)
    return misfits | packed.is_crowded(ids) if _affords_mask(problem, machine) else misfits


def _affords_mask(p: Problem, machine: Environment) -> bool:
    """Every step sets a rare branch's memory aside, so the mask may be twice as large as q."""
    return p.kv_len <= 2 * p.heads * p.head_size and not needs.of_dense(p, machine)


def forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    """The stats are the log-sum-exp."""

    def by_cudnn(route: ModuleType, call: Problem, its_operands: Operands, _: Take) -> Result:
        result, lse = passes.forward(route, call, machine, its_operands)
        return Result(result.out, lse)

    def by_reference(call: Problem, its_operands: Operands, _: Take) -> Result:
        with_lse = dataclasses.replace(call, return_lse=True)
        return detour.forward(with_lse, machine, its_operands).result

    servers = _Servers(partial(by_cudnn, packed), partial(by_cudnn, dense), by_reference)
    out, lse = _Strays(problem, machine, operands).mend(servers)
    return Saved(Result(out, lse if problem.return_lse else None), lse)


def backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
    is_huge: jax.Array,
) -> Gradients:
    """`is_huge` sends the whole call to the reference."""

    def by_cudnn(route: ModuleType, call: Problem, its_operands: Operands, take: Take) -> Gradients:
        rest = take(saved), take(cotangent), wanted
        return passes.backward(route, call, machine, its_operands, *rest)

    def by_reference(call: Problem, its_operands: Operands, take: Take) -> Gradients:
        return detour.backward(call, machine, its_operands, take(cotangent), wanted)

    servers = _Servers(partial(by_cudnn, packed), partial(by_cudnn, dense), by_reference)
    return _Strays(problem, machine, operands).mend(servers, is_huge)


class _Strays:
    def __init__(self, problem: Problem, machine: Environment, operands: Operands) -> None:
        self._problem, self._operands = problem, operands
        self._affords_mask = _affords_mask(problem, machine)
        self._may_sort = problem.window is None or problem.window >= problem.q_len
        ids: Any = operands.q_ids
        self._order = jnp.argsort(ids, 1, dtype=jnp.int32)
        is_stray = orders.strays_among(ids, self._order)
        self._candidates = self._order if self._may_sort else orders.positions_like(ids)
        self._is_stray = is_stray if self._may_sort else orders.put(is_stray, self._order, is_stray)
        """For each of the candidates."""
        self._before = jnp.pad(self._is_stray.cumsum(1, dtype=jnp.int32), ((0, 0), (1, 0)))
        """[batch, length + 1]: how many strays lie before one."""
        self._room = round_up(-(-problem.q_len // _SHARE), LENGTH_STEP)

    def mend(self, by: _Servers, *is_huge: jax.Array) -> Any:
        p, operands = self._problem, self._operands
        ids: Any = operands.q_ids
        whole = p, operands, lambda x: x
        unfit = [*is_huge, jnp.any(ids != operands.kv_ids)]
        anything = partial(by.reference, *whole)
        if self._affords_mask:
            unfit.append(packed.is_crowded(ids))
            masked = partial(by.dense, *whole)
            anything = partial(detour.choose, [*is_huge], anything, masked) if is_huge else masked
        are_many = jnp.any(self._before[:, -1] > self._room)
        all_sorted = partial(self._all_sorted, by.packed)

        def apart() -> Any:
            return self._apart(by.packed(*whole), by.packed if self._may_sort else by.reference)

        if p.q_len <= _SHORT:
            return detour.choose(unfit, anything, all_sorted) if self._may_sort else anything()
        if not self._may_sort:
            return detour.choose([are_many, *unfit], anything, apart)
        rarer = partial(detour.choose, unfit, anything, all_sorted)
        return detour.choose([are_many, *unfit], rarer, apart)

    def _all_sorted(self, serve: Serve) -> Any:
        take = partial(_take, self._order)
        found = serve(self._problem, take(self._operands), take)
        return _take(jnp.argsort(self._order, 1, dtype=jnp.int32), found)

    def _apart(self, usual: Any, serve: Serve) -> Any:
        """The room that is left over is zeros, with empty spans."""
        length, room = self._problem.q_len, self._room
        unused = jnp.full_like(self._order, length, shape=(len(self._order), room))
        places = orders.put(
            unused, jnp.where(self._is_stray, self._before[:, :-1], room), self._candidates
        )
        take = partial(_take, places)
        own = take(self._operands)
        lengths: Any = {"q_len": room, "kv_len": room}
        short = dataclasses.replace(self._problem, **lengths, shifted=not self._may_sort)
        if self._may_sort:  # the leftover room must not join the last stray's document
            ids = _with_unlike_rest(own.q_ids, places < length)
            own = own._replace(q_ids=ids, kv_ids=ids)
        else:
            spans = own.span_begins, own.span_ends
            begins, ends = (jnp.take_along_axis(self._before, x, 1, mode="clip") for x in spans)
            own = own._replace(span_begins=begins, span_ends=ends)

        def put(x: jax.Array, part: jax.Array) -> jax.Array:
            """The sinks' gradient has come from the mended forward pass."""
            return x if x.ndim == 1 else orders.put(x, places, part.astype(x.dtype))

        return jax.tree.map(put, usual, serve(short, own, take))


def _with_unlike_rest(ids: Any, is_real: jax.Array) -> jax.Array:
    """For sorted ids: those that are not real get one that differs from the last that is."""
    last = jnp.where(is_real, ids, ids[:, :1]).max(1, keepdims=True)
    return jnp.where(is_real, ids, ~last)


def _take[T](places: jax.Array, arrays: T) -> T:
    """Sinks have no tokens, and stay as they are."""
    return jax.tree.map(lambda x: x if x.ndim == 1 else orders.take(x, places), arrays)

"""Mends the packed route's results for the tokens whose id comes back, as padding's often does.

That route takes each run of an id for a document. Strays meet no other token, so they are served
as a short call of their own, or with all the others if they are many. Sorted by id, they suit the
packed route again. But a window counts positions, so then the reference serves them.
"""

import dataclasses
import functools
from collections.abc import Callable, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from levattn.backends import detour
from levattn.backends.contract import Saved
from levattn.backends.cudnn import packed, passes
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


def forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    """The stats are the log-sum-exp."""

    def by_cudnn(call: Problem, its_operands: Operands, _: Take) -> Result:
        result, lse = passes.forward(packed, call, machine, its_operands)
        return Result(result.out, lse)

    def by_reference(call: Problem, its_operands: Operands, _: Take) -> Result:
        with_lse = dataclasses.replace(call, return_lse=True)
        return detour.forward(with_lse, machine, its_operands).result

    out, lse = _Strays(problem, operands).mend(by_cudnn, by_reference)
    return Saved(Result(out, lse if problem.return_lse else None), lse)


def backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
    is_unfit: jax.Array,
) -> Gradients:
    """`is_unfit` sends the whole call to the reference."""

    def by_cudnn(call: Problem, its_operands: Operands, take: Take) -> Gradients:
        rest = take(saved), take(cotangent), wanted
        return passes.backward(packed, call, machine, its_operands, *rest)

    def by_reference(call: Problem, its_operands: Operands, take: Take) -> Gradients:
        return detour.backward(call, machine, its_operands, take(cotangent), wanted)

    return _Strays(problem, operands).mend(by_cudnn, by_reference, is_unfit)


class _Strays:
    def __init__(self, problem: Problem, operands: Operands) -> None:
        self._problem, self._operands = problem, operands
        self._may_sort = problem.window is None or problem.window >= problem.q_len
        ids: Any = operands.q_ids
        positions = jnp.zeros_like(ids) + jnp.arange(problem.q_len, dtype=jnp.int32)[None]
        ids, self._order = lax.sort((ids, positions), num_keys=2)
        is_stray = _comes_back(ids, self._order, positions)
        self._candidates = self._order if self._may_sort else positions
        self._is_stray = is_stray if self._may_sort else _put(is_stray, self._order, is_stray)
        """For each of the candidates."""
        self._before = jnp.pad(self._is_stray.cumsum(1, dtype=jnp.int32), ((0, 0), (1, 0)))
        """[batch, length + 1]: how many strays lie before one."""
        self._room = round_up(-(-problem.q_len // _SHARE), LENGTH_STEP)

    def mend(self, by_cudnn: Serve, by_reference: Serve, *unfit: jax.Array) -> Any:
        p, operands = self._problem, self._operands
        anything = functools.partial(by_reference, p, operands, lambda x: x)
        unfit += (jnp.any(operands.q_ids != operands.kv_ids),)
        are_many = jnp.any(self._before[:, -1] > self._room)
        all_sorted = functools.partial(self._all_sorted, by_cudnn)

        def apart() -> Any:
            usual = by_cudnn(p, operands, lambda x: x)
            return self._apart(usual, by_cudnn if self._may_sort else by_reference)

        if p.q_len <= _SHORT:
            return detour.choose([*unfit], anything, all_sorted) if self._may_sort else anything()
        if not self._may_sort:
            return detour.choose([are_many, *unfit], anything, apart)
        rarer = functools.partial(detour.choose, [*unfit], anything, all_sorted)
        return detour.choose([are_many, *unfit], rarer, apart)

    def _all_sorted(self, serve: Serve) -> Any:
        take = functools.partial(_take, self._order)
        found = serve(self._problem, take(self._operands), take)
        return _take(jnp.argsort(self._order, 1, dtype=jnp.int32), found)

    def _apart(self, usual: Any, serve: Serve) -> Any:
        """The room that is left over is zeros, with empty spans."""
        length, room = self._problem.q_len, self._room
        unused = jnp.full_like(self._order, length, shape=(len(self._order), room))
        places = _put(
            unused, jnp.where(self._is_stray, self._before[:, :-1], room), self._candidates
        )
        take = functools.partial(_take, places)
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
            return x if x.ndim == 1 else _put(x, places, part.astype(x.dtype))

        return jax.tree.map(put, usual, serve(short, own, take))


def _comes_back(ids: jax.Array, order: jax.Array, places: jax.Array) -> jax.Array:
    """For sorted ids: whether their tokens span more positions than they number."""
    starts = packed.run_starts(ids)
    first = lax.cummax(jnp.where(starts, places, 0), 1)
    last = lax.cummin(jnp.where(jnp.roll(starts, -1, 1), places, ids.shape[1]), 1, reverse=True)
    begins, ends = (jnp.take_along_axis(order, at, 1, mode="clip") for at in (first, last))
    return ends - begins > last - first


def _with_unlike_rest(ids: Any, is_real: jax.Array) -> jax.Array:
    """For sorted ids: those that are not real get one that differs from the last that is."""
    last = jnp.where(is_real, ids, ids[:, :1]).max(1, keepdims=True)
    return jnp.where(is_real, ids, ~last)


def _take[T](places: jax.Array, arrays: T) -> T:
    """Sinks have no tokens, and stay as they are."""
    rows = jax.vmap(lambda row, at: row.at[at].get(mode="fill", fill_value=0))
    return jax.tree.map(lambda x: x if x.ndim == 1 else rows(x, places), arrays)


def _put(x: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, at, own: row.at[at].set(own, mode="drop"))(x, places, values)

"""Makes a backend's two passes into a function that has every derivative.

One reverse pass, which is all that training needs, is the backend's own. Any other derivative
comes from the reference's tangents. `custom_vjp` could not do that, as it forbids `jvp`, and a
`custom_jvp` rule cannot tell `jvp` from the first half of `grad`. So the rule binds a linear
primitive: evaluating it gives the reference's tangents, and transposing it gives backward.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from levattn.backends import checkpoint_names, sharded_vmap
from levattn.backends.contract import Implementation, Saved
from levattn.backends.nested_jvp import with_jvp
from levattn.backends.reference import tangents
from levattn.machines.environment import Environment
from levattn.objection import warn_once
from levattn.problem import Problem
from levattn.problem.operands import DIFFERENTIABLE, Gradients, Operands
from levattn.problem.result import Result
from levattn.request import AttentionBackend

Steps = Callable[[Problem | None], Callable[..., Any]]
"""Gives a backend's step for a call of these sizes, or with None for the route's own.

Forward's takes the operands to `Saved`. Backward's takes those two and the cotangent to gradients.
"""


@dataclass(frozen=True)
class Passes:
    """Makes a pass out of a backend's steps. Context parallelism takes several; this takes one."""

    is_differentiated: bool = dataclasses.field(default=False, kw_only=True)
    """JAX will look inside `forward` for its derivative."""
    needs_output: bool = dataclasses.field(default=True, kw_only=True)
    """What the implementation's field of this name says of the call."""

    def forward(self, steps: Steps, operands: Operands) -> Saved:
        return steps(None)(operands)

    def backward(
        self,
        steps: Steps,
        operands: Operands,
        saved: Saved,
        cotangent: Result,
        wanted: frozenset[str],
    ) -> Gradients:
        found = steps(None)(operands, saved, cotangent)
        return {name: found[name].astype(getattr(operands, name).dtype) for name in sorted(wanted)}


@dataclass(frozen=True)
class Route:
    implementation: Implementation
    problem: Problem
    machine: Environment
    passes: Passes
    under_sharded_vmap: bool

    def forward(self, operands: Operands) -> Saved:
        return self.passes.forward(self.own(self.implementation.forward), operands)

    def own(self, step: Any) -> Steps:
        """One of the backend's steps, as a function of arrays."""

        def bound_to(call: Problem | None) -> Callable[..., Any]:
            bound = functools.partial(step, self.resized(call), self.machine)
            return sharded_vmap.locally(bound) if self.under_sharded_vmap else bound

        return bound_to

    def resized(self, call: Problem | None) -> Problem:
        """The scale and `forward_only` are set after a strategy has drawn up its calls."""
        own = self.problem
        return dataclasses.replace(call or own, scale=own.scale, forward_only=own.forward_only)

    def plainly(self, operands: Operands, **changed: jax.Array) -> Result:
        """The same function, in a form that JAX can differentiate to any order."""
        if (name := self.implementation.backend) is not AttentionBackend.REFERENCE:
            warn_once(f"{name} has no forward-mode or second derivative, so reference computes it")

        def steps(call: Problem | None) -> Callable[[Operands], Saved]:
            return lambda x: Saved(tangents.attend(self.resized(call), self.machine, x), None)

        passes = dataclasses.replace(self.passes, is_differentiated=True)
        return passes.forward(steps, operands._replace(**changed)).result


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def attend(route: Route, operands: Operands) -> Result:
    problem = dataclasses.replace(route.problem, forward_only=True)
    return dataclasses.replace(route, problem=problem).forward(operands).result


def _attend_jvp(route: Route, primals: tuple[Operands], moves: tuple[Operands]) -> Any:
    (operands,) = primals
    (out, lse), stats = _forward(route, operands)
    lse, stats = checkpoint_name((lse, stats), checkpoint_names.LOG_SUM_EXP)
    saved = Saved(Result(checkpoint_name(out, checkpoint_names.OUTPUT), lse), stats)
    moved = {
        name: move
        for name, move in moves[0].present().items()
        if name in DIFFERENTIABLE and not isinstance(move, SymbolicZero)
    }
    return saved.result, _linear(route, saved, operands, moved)


attend.defjvp(_attend_jvp, symbolic_zeros=True)


def _forward(route: Route, operands: Operands) -> Saved:
    def rule(primals: Any, moves: Any) -> tuple[Saved, Saved]:
        """The stats stand still: no derivative below looks at them."""
        saved = _forward(route, *primals)
        change = jax.jvp(route.plainly, primals, moves)[1]
        return saved, Saved(change, jax.tree.map(zero_from_primal, saved.stats))

    return with_jvp(route.forward, rule)(operands)


def _backward(
    route: Route, wanted: frozenset[str], saved: Saved, operands: Operands, cotangent: Result
) -> Gradients:
    def step(problem: Problem, machine: Environment, *arrays: Any) -> Gradients:
        operands, saved, cotangent = arrays
        assert route.implementation.backward
        found = route.implementation.backward(problem, machine, operands, saved, cotangent, wanted)
        return {name: found[name] for name in wanted}

    def whole(saved: Saved, operands: Operands, cotangent: Result) -> Gradients:
        return route.passes.backward(route.own(step), operands, saved, cotangent, wanted)

    def plainly(operands: Operands, cotangent: Result) -> Gradients:
        floats = {name: getattr(operands, name) for name in wanted}
        result, pull_back = jax.vjp(lambda floats: route.plainly(operands, **floats), floats)
        if cotangent.lse is None:
            cotangent = Result(cotangent.out, jax.tree.map(zero_from_primal, result.lse))
        return pull_back(cotangent)[0]

    def rule(primals: Any, moves: Any) -> tuple[Gradients, Gradients]:
        return _backward(route, wanted, *primals), jax.jvp(plainly, primals[1:], moves[1:])[1]

    return with_jvp(whole, rule)(saved, operands, cotangent)


def _linear(route: Route, saved: Saved, operands: Operands, moved: Gradients) -> Result:
    """The result's tangents. The primitive takes the leaves of (saved, operands), then `moved`."""
    fixed, structure = jax.tree.flatten((saved, operands))
    results, result_structure = jax.tree.flatten(saved.result)

    def evaluate(fixed: Sequence[Any], moves: Sequence[Any]) -> list[Any]:
        operands = jax.tree.unflatten(structure, fixed)[1]
        floats = {name: getattr(operands, name) for name in names}
        change = dict(zip(names, moves, strict=True))
        return jax.tree.leaves(
            jax.jvp(lambda floats: route.plainly(operands, **floats), (floats,), (change,))[1]
        )

    def transpose(fixed: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        saved, operands = jax.tree.unflatten(structure, fixed)
        found = _backward(route, frozenset(names), saved, operands, Result(*cotangents))
        return [found[name] for name in names]

    names = tuple(moved)
    rules = _Rules(evaluate, transpose, len(fixed), len(results))
    return jax.tree.unflatten(
        result_structure, _linear_p.bind(*fixed, *moved.values(), rules=rules)
    )


@dataclass(frozen=True)
class _Rules:
    evaluate: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
    transpose: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
    fixed: int
    """How many operands come before the linear ones."""
    results: int
    """The first operands are the primal results, whose types the tangents share."""

    def __repr__(self) -> str:
        return "attention"


def _evaluate(*arguments: Any, rules: _Rules) -> list[Any]:
    return rules.evaluate(arguments[: rules.fixed], arguments[rules.fixed :])


def _transpose(cotangents: Sequence[Any], *arguments: Any, rules: _Rules) -> list[Any]:
    d_out, *d_lse = cotangents
    given = [ad.instantiate_zeros(d_out), *(x for x in d_lse if not isinstance(x, ad.Zero))]
    found = rules.transpose(arguments[: rules.fixed], given)
    linear = map(ad.is_undefined_primal, arguments[rules.fixed :])
    return [None] * rules.fixed + [
        x if ours else None for x, ours in zip(found, linear, strict=True)
    ]


def _jvp(primals: Sequence[Any], moves: Sequence[Any], *, rules: _Rules) -> Any:
    moves = [
        zero_from_primal(x) if isinstance(m, ad.Zero) else m
        for x, m in zip(primals, moves, strict=True)
    ]
    return jax.jvp(functools.partial(_evaluate, rules=rules), list(primals), moves)


def _batch(axis: Any, arguments: Sequence[Any], places: Sequence[Any], *, rules: _Rules) -> Any:
    """Operands that are not mapped stay so, which keeps a shared mask from being repeated."""
    if all(place is None for place in places):
        return _linear_p.bind(*arguments, rules=rules), [None] * rules.results
    axes = [
        None if place is None and rules.results <= index < rules.fixed else 0
        for index, place in enumerate(places)
    ]
    arguments = [
        x
        if wanted is None
        else batching.bdim_at_front(x, place, axis.size, axis.explicit_mesh_axis)
        for x, place, wanted in zip(arguments, places, axes, strict=True)
    ]

    def mapped(rule: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
        over = jax.vmap(rule, (axes[: rules.fixed], 0))
        return lambda fixed, linear: over(list(fixed), list(linear))

    rules = _Rules(mapped(rules.evaluate), mapped(rules.transpose), rules.fixed, rules.results)
    return _linear_p.bind(*arguments, rules=rules), [0] * rules.results


_linear_p = Primitive("levattn_tangents")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *types, rules: types[: rules.results])
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch

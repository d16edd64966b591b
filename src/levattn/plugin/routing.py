"""Sends a call of one of Levanter's attention functions to `serve`, or back to Levanter."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from levattn import operations, settings
from levattn.backends.contract import Implementation
from levattn.objection import warn_once
from levattn.plugin import reporting
from levattn.plugin.unknowns import UPGRADE
from levattn.problem import AnyProblem
from levattn.request import AttentionBackend
from levattn.serve import serve
from levattn.settings import Settings


class Call(NamedTuple):
    """A Levanter call in our terms."""

    problem: AnyProblem
    operands: Any
    finish: Callable[[Any], Any]
    """Makes what the caller expects from the result."""
    options: dict[str, Any]
    """The keywords of `serve`."""


Translate = Callable[[inspect.BoundArguments], Call]


def route(
    translate: Translate, required: Sequence[str], stock: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`required` has the parameters without which `translate` cannot work."""
    reporting.follow_decisions()
    settings.warn_of_unstarted()
    bound = inspect.signature(stock).bind(*args, **kwargs)
    bound.apply_defaults()
    with jax.named_scope("levattn"):
        if call := _translated(translate, required, bound):
            operation = operations.of(call.problem)
            result = serve(
                operation, call.problem, call.operands, settings.current(), **call.options
            )
            if not isinstance(result, Implementation):
                return call.finish(result)
            if result.loan:
                kwargs["implementation"] = result.name
    with settings.using(Settings()):  # Levanter's JAX loop calls back into `stock`'s name
        return stock(*args, **kwargs)


def _translated(
    translate: Translate, required: Sequence[str], bound: inspect.BoundArguments
) -> Call | None:
    """None for a call that we cannot read and may hand back."""
    try:
        if missing := [name for name in required if name not in bound.arguments]:
            raise TypeError(
                f"This Levanter release's attention has no parameter {missing[0]!r}. Fix: {UPGRADE}"
            )
        return translate(bound)
    except (TypeError, ValueError) as error:
        asked = settings.current()
        assert asked.request is not None
        allowed = {AttentionBackend.AUTO, AttentionBackend.LEVANTER} & set(asked.request.backends)
        promised = (
            asked.deterministic or asked.precise_gradients or asked.context_strategy != "auto"
        )
        if not allowed or promised:  # Levanter ignores our options
            raise
        warn_once(f"using levanter for a call that the other backends refuse: {error}")
        return None

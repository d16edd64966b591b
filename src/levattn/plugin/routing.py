"""Stands in for Levanter's attention functions, and sends each call where the request says."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax

from levattn import settings
from levattn.backends.runner import Runner
from levattn.plugin import reporting
from levattn.plugin.call import UPGRADE, Call
from levattn.request import AttentionBackend, Request
from levattn.selection import dispatch, log
from levattn.settings import Settings


class Translator(Protocol):
    @property
    def REQUIRED(self) -> Sequence[str]:
        """The parameters without which `translate` cannot work."""

    def translate(self, bound: inspect.BoundArguments) -> Call: ...


def install(stock: Callable[..., Any], translator: Translator) -> None:
    replace(stock, route(stock, translator))
    log.add_listener(reporting.update_summary)


def replace(stock: Callable[..., Any], routed: Callable[..., Any]) -> None:
    """Wherever `stock` is bound: model files import it by name."""
    if hasattr(stock, "levattn_stock"):
        return
    routed.levattn_stock = stock  # type: ignore[attr-defined]
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name in [name for name, value in list(names.items()) if value is stock]:
            names[name] = routed


def route(stock: Callable[..., Any], translator: Translator) -> Callable[..., Any]:
    """A function that is `stock` until a backend is requested."""
    signature = inspect.signature(stock)

    def delegate(*args: Any, **kwargs: Any) -> Any:
        with settings.using(Settings()):  # Levanter's JAX loop calls back into `stock`'s name
            return stock(*args, **kwargs)

    @functools.wraps(stock)
    def routed(*args: Any, **kwargs: Any) -> Any:
        wanted = settings.current().request
        if wanted is None:
            return stock(*args, **kwargs)
        reporting.note_call()
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        with jax.named_scope("levattn"):
            call = _translate(translator, bound, wanted)
            output = None if call is None else _serve(call)
        return delegate(*args, **kwargs) if output is None else output

    return routed


def _translate(
    translator: Translator, bound: inspect.BoundArguments, wanted: Request
) -> Call | None:
    """None for a call that we cannot read and may hand back."""
    try:
        if missing := [name for name in translator.REQUIRED if name not in bound.arguments]:
            raise TypeError(
                f"This Levanter release's attention has no parameter {missing[0]!r}. Fix: {UPGRADE}"
            )
        return translator.translate(bound)
    except (TypeError, ValueError) as error:
        allowed = {AttentionBackend.AUTO, AttentionBackend.LEVANTER} & set(wanted.backends)
        if not allowed or settings.current() != Settings(wanted):  # Levanter ignores our options
            raise
        _warn_once(f"levattn: using levanter for a call that the other backends refuse: {error}")
        return None


def _serve(call: Call) -> Any:
    """None if the decision is Levanter's own attention."""
    if _only_shapes_wanted():
        runner = Runner(AttentionBackend.REFERENCE, call.machine)
    else:
        runner = dispatch.decide(
            call.local,
            call.machine,
            stock=call.stock,
            objections=call.objections,
            remarks=call.remarks,
        )
    if runner.backend is AttentionBackend.LEVANTER:
        return None
    return call.run(runner)


def _only_shapes_wanted() -> bool:
    """Whether this is the trace with which microbatching sizes its accumulators.

    It has the whole batch, which never runs, so it must neither be logged nor refused.
    """
    frame = inspect.currentframe()
    while frame and frame.f_back:
        caller = frame.f_back.f_globals.get("__name__")
        if frame.f_code.co_name == "filter_eval_shape" and caller == "levanter.grad_accum":
            return True
        frame = frame.f_back
    return False


@functools.cache
def _warn_once(message: str) -> None:
    log.logger.warning("%s", message)

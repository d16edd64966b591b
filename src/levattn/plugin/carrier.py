"""Configs that carry our keys, through copies and pickle, to the process that runs them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import levattn
from levattn import settings
from levattn.plugin import keys
from levattn.settings import Settings


@dataclasses.dataclass
class _Adopted:
    settings: Settings
    awaits_its_run: bool
    """Its program may still start a run with a config inside it, which has no keys of its own."""


_last: _Adopted | None = None


def with_keys(config: Any, asked: Settings) -> Any:
    """A copy of a stock config, or of a result of this function."""
    assert asked.request is not None
    keys.check_model(getattr(config, "model", None), asked.request)
    # Plain strings: draccus dumps an enum as a Python tag that it cannot load again.
    names = [backend.value for backend in asked.request.backends]
    state = vars(config) | {
        keys.BACKEND: names[0] if len(names) == 1 else names,
        keys.DETERMINISTIC: asked.deterministic,
        keys.PRECISE_GRADIENTS: asked.precise_gradients,
        keys.CONTEXT_STRATEGY: asked.context_strategy.value,
    }
    return instantiate(vars(type(config)).get("levattn_stock", type(config)), state)


def instantiate(stock: type, state: dict[str, Any]) -> Any:
    """Skips `__init__`: the stock class's `__post_init__` has run on these values already."""
    config = object.__new__(_subclass(stock))
    vars(config).update(state)
    return config


def adopt(config: Any, *, awaits_its_run: bool = True) -> None:
    """Enables what a config with our keys asks for."""
    global _last
    options = {keys.keyword(key): getattr(config, key) for key in keys.OPTIONS}
    levattn.enable(getattr(config, keys.BACKEND), **options)
    _last = _Adopted(settings.current(), awaits_its_run)


def is_enabled_by_a_call() -> bool:
    """Of `levattn.enable`, as opposed to by a config or not at all."""
    enabled = settings.enabled()
    return bool(enabled and enabled.request) and not (_last and enabled is _last.settings)


def forget() -> None:
    """Undoes what an earlier config enabled."""
    if not is_enabled_by_a_call():
        settings.replace(None)


def route_initialize(stock: Callable[..., None]) -> Callable[..., None]:
    """Levanter's programs begin with `initialize(config)`, so that is the config being run."""

    @functools.wraps(stock)
    def initialize(config: Any, *args: Any, **kwargs: Any) -> None:
        if hasattr(config, "levattn_stock"):
            adopt(config, awaits_its_run=False)
        elif hasattr(config, "trainer") and _last and not _last.awaits_its_run:
            forget()
        stock(config, *args, **kwargs)

    return initialize


@functools.cache
def _subclass(stock: Any) -> Any:
    """Our keys are its fields, so that they show in the config that Levanter logs."""

    def reduce(config: Any) -> Any:
        from levattn.plugin.config import _unpickle  # stored configs know it by this name

        return _unpickle, (stock, vars(config))

    return dataclasses.make_dataclass(
        stock.__name__,
        [
            (keys.BACKEND, str | list[str], dataclasses.field(default="auto", kw_only=True)),
            (keys.DETERMINISTIC, bool, dataclasses.field(default=False, kw_only=True)),
            (keys.PRECISE_GRADIENTS, bool, dataclasses.field(default=False, kw_only=True)),
            (keys.CONTEXT_STRATEGY, str, dataclasses.field(default="auto", kw_only=True)),
        ],
        bases=(stock,),
        namespace={"__reduce__": reduce, "levattn_stock": stock},
        frozen=stock.__dataclass_params__.frozen,
    )

"""Configs that carry our keys, through copies and pickle, to the run that follows them."""

import copy
import dataclasses
import functools
import sys
from typing import Any

from levattn import settings
from levattn.plugin import keys
from levattn.request import RequestLike
from levattn.settings import Settings

_FORMAT = 2
"""Of a pickled config. 0.1.0 wrote the first."""


def configure[Config](
    config: Config,
    backend: RequestLike = "auto",
    *,
    deterministic: bool = False,
    precise_gradients: bool | None = None,
    context_strategy: str = "auto",
) -> Config:
    """A copy of a Levanter config that carries our keys, as if it had been read from YAML.

    They go with it through pickle and `dataclasses.replace`, and take effect when it is run.
    """
    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        raise TypeError(f"config must be a config such as TrainLmConfig(...), got {config!r}.")
    asked = Settings.parse(backend, deterministic, precise_gradients, context_strategy)
    configured = with_keys(config, asked)
    settings.expect_run(asked)
    return configured


def with_keys(config: Any, asked: Settings) -> Any:
    """A copy of a stock config, or of a result of this function."""
    assert asked.request is not None
    keys.check_model(getattr(config, "model", None), asked.request)
    return _instance(_with_fields(_stock_class(config)), vars(config) | keys.written(asked))


def settings_of(config: object) -> Settings | None:
    """What a config carries: in its own keys, or as a trainer config inside one that has them."""
    return getattr(config, "levattn_settings", None)


def mark_trainers(config: Any) -> None:
    """Marin's programs start a run with only a trainer config, so each inside gets the settings."""
    if _has_fields(config):
        vars(config).update(_marked(vars(config), settings_of(config)))


def _marked(value: Any, asked: Any) -> Any:
    """Copies only what it changes, since the stock config shares its parts."""
    if isinstance(value, dict):
        changes = {k: new for k, old in value.items() if (new := _marked(old, asked)) is not old}
        return value | changes if changes else value
    if type(value) in (list, tuple):
        items = dict(enumerate(value))
        return value if (new := _marked(items, asked)) is items else type(value)(new.values())
    if not dataclasses.is_dataclass(value) or isinstance(value, type) or _has_fields(value):
        return value
    if isinstance(value, getattr(sys.modules.get("levanter.trainer"), "TrainerConfig", ())):
        marked = _with_mark(_stock_class(value), asked)
        return value if type(value) is marked else _instance(marked, vars(value))
    state = getattr(value, "__dict__", {})
    if (new := _marked(state, asked)) is state:
        return value
    vars(changed := copy.copy(value)).update(new)
    return changed


def _has_fields(config: object) -> bool:
    return isinstance(getattr(type(config), "levattn_settings", None), property)


def _stock_class(config: Any) -> type:
    return vars(type(config)).get("levattn_stock", type(config))


def _instance(kind: type, state: dict[str, Any]) -> Any:
    """Skips `__init__`: the stock class's `__post_init__` has run on these values already."""
    config: Any = object.__new__(kind)
    vars(config).update(state)
    mark_trainers(config)
    return config


@functools.cache
def _with_fields(stock: Any) -> Any:
    """Our keys are its fields, so that they show in the config that Levanter logs."""

    def after_init(config: Any, *init_vars: Any) -> None:
        getattr(stock, "__post_init__", lambda *_: None)(config, *init_vars)
        mark_trainers(config)

    return dataclasses.make_dataclass(
        stock.__name__,
        [
            (key, kind, dataclasses.field(default=default, kw_only=True))
            for key, (kind, default) in keys.FIELDS.items()
        ],
        bases=(stock,),
        namespace={
            "levattn_stock": stock,
            "levattn_settings": property(lambda config: keys.read(vars(config))),
            "__post_init__": after_init,
            "__reduce__": lambda config: (_unpickle, (stock, vars(config), None, _FORMAT)),
        },
        frozen=stock.__dataclass_params__.frozen,
    )


@functools.cache
def _with_mark(stock: Any, asked: Settings) -> type:
    """The class holds the settings. `dataclasses.replace` keeps that, and no dump shows it."""
    members = {
        "levattn_stock": stock,
        "levattn_settings": asked,
        "__eq__": lambda config, other: isinstance(other, stock) and vars(config) == vars(other),
        "__reduce__": lambda config: (
            _unpickle,
            (stock, vars(config), keys.written(asked), _FORMAT),
        ),
    }
    return type(stock.__name__, (stock,), members)


def _unpickle(
    stock: type, state: dict[str, Any], mark: dict[str, Any] | None = None, version: int = 1
) -> Any:
    """Stored configs name this function, so it stays here, and takes all that it ever took."""
    if version == 1:  # it stored False for a key that was not set, and had no way to turn them off
        state = state | {keys.PRECISE_GRADIENTS: state.get(keys.PRECISE_GRADIENTS) or None}
    config = _instance(_with_mark(stock, keys.read(mark)) if mark else _with_fields(stock), state)
    settings.expect_run(settings_of(config))
    return config

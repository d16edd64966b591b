"""Reads our keys out of a Levanter config, in the places and spellings that people use."""

import dataclasses
import difflib
import typing
from collections.abc import Mapping
from typing import Any

from levattn import request
from levattn.request import AttentionBackend, ContextStrategy, Request
from levattn.settings import Settings

BACKEND = "attention_backend"
DETERMINISTIC = "attention_deterministic"
PRECISE_GRADIENTS = "attention_precise_gradients"
CONTEXT_STRATEGY = "attention_context_strategy"
FIELDS: dict[str, tuple[Any, Any]] = {
    BACKEND: (str | list[str], "auto"),
    DETERMINISTIC: (bool, False),
    PRECISE_GRADIENTS: (bool | None, None),
    CONTEXT_STRATEGY: (str, "auto"),
}
"""The type and the default of each in a config that carries them."""
SECTIONS = ("model", "trainer")
"""The keys belong at the top level, but mean the same under these."""

_LEVANTERS_KEY = "attn_backend"
_LEVANTERS_SWITCHES = (_LEVANTERS_KEY, "use_flash_attention", "attention_implementation")
_RANKED_BY_AUTO = ("gpu_fa4_cute", "gpu_fa4_cute_sm100")


class ConfigError(ValueError):
    """The config's attention settings cannot be obeyed. The message says what to change."""


def written(asked: Settings) -> dict[str, Any]:
    """As plain values: draccus dumps an enum as a Python tag that it cannot load again."""
    assert asked.request is not None
    names = [backend.value for backend in asked.request.backends]
    return {
        BACKEND: names[0] if len(names) == 1 else names,
        DETERMINISTIC: asked.deterministic,
        PRECISE_GRADIENTS: asked.precise_gradients,
        CONTEXT_STRATEGY: asked.context_strategy.value,
    }


def read(fields: Mapping[str, Any]) -> Settings:
    """The inverse of `written`. A key that is left out has its default."""
    return Settings.parse(*(fields.get(key, default) for key, (_, default) in FIELDS.items()))


def take(
    raw: dict[str, Any], config_class: type, default: Request | None = None
) -> Settings | None:
    """Removes our keys from a config that is not yet decoded. None if it asks for nothing.

    An override from the command line stands under the name `--key`.
    """
    found = _pop_keys(raw, config_class)
    values = {
        key: _one_value(key, {at: _read(key, at, x) for at, x in places.items()})
        for key, places in found.items()
    }
    wanted = values.pop(BACKEND) or default
    options = {key: x for key, x in values.items() if x not in (None, FIELDS[key][1])}
    for key, value in options.items():
        if value is not False:
            _needs_our_backends(f"{key} is {str(value).lower()}", wanted)
    return None if wanted is None else read({BACKEND: wanted} | options)


def _needs_our_backends(wish: str, wanted: Request | None) -> None:
    if wanted is None:
        raise ConfigError(
            f"{wish}, but {BACKEND} is not set, so Levanter's own attention "
            f"would run and ignore it. Fix: add `{BACKEND}: auto`"
        )
    if AttentionBackend.LEVANTER in wanted.backends:
        raise ConfigError(
            f"{wish}, but {BACKEND} is {wanted}, and Levanter's own attention "
            f"cannot promise that. Fix: set `{BACKEND}: auto`"
        )


def check_model(model: object, wanted: Request) -> None:
    """Raises if the decoded model section picks an attention that `wanted` would override."""
    if AttentionBackend.LEVANTER in wanted.backends or not dataclasses.is_dataclass(model):
        return
    for field in dataclasses.fields(model):
        if field.name not in _LEVANTERS_SWITCHES:
            continue
        # A model's default is no wish of the user's, even where a dumped config spells it out.
        value = getattr(model, field.name)
        is_ranked = AttentionBackend.AUTO in wanted.backends and value in _RANKED_BY_AUTO
        if value not in (field.default, None, True, "default") and not is_ranked:
            raise ConfigError(
                f"{BACKEND} is {wanted}, but model.{field.name} is {str(value).lower()}, which "
                f"picks one of Levanter's own. Fix: remove model.{field.name}, or set "
                f"`{BACKEND}: levanter` to use it"
            )


def _pop_keys(raw: dict[str, Any], config_class: type) -> dict[str, dict[str, Any]]:
    """For each of our keys, its values by the place where they stood."""
    found: dict[str, dict[str, Any]] = {key: {} for key in FIELDS}
    for key, places in found.items():
        if (place := f"--{key}") in raw:
            places[place] = raw.pop(place)

    sections = {"": raw} | {f"{s}.": raw[s] for s in SECTIONS if isinstance(raw.get(s), dict)}
    for prefix, section in sections.items():
        declared = typing.get_type_hints(config_class).get(prefix[:-1]) if prefix else config_class
        own = _own_fields(declared, section)
        for spelt in [name for name in section if name not in own]:
            # Levanter joins the files of --configs, which leaves a byte-order mark on a key.
            key = str(spelt).lstrip("\ufeff").strip().lower().replace("-", "_")
            if key == _LEVANTERS_KEY and (prefix != "model." or _is_ours(section[spelt])):
                key = BACKEND
            if key in found:
                found[key][f"{prefix}{spelt}"] = section.pop(spelt)
            elif close := difflib.get_close_matches(key, found, 1, 0.85):
                raise ConfigError(f"There is no key {prefix}{spelt}. Did you mean {close[0]}?")
    return found


def _own_fields(declared: Any, section: dict[str, Any]) -> set[str]:
    """Those of the class that a section decodes to. They are the program's, whatever their names.

    Levanter's own key is not among them, as people write our backends under it.
    """
    fields: list[Any] = []
    for kind in typing.get_args(declared) or [declared]:
        if hasattr(kind, "get_known_choices"):
            choice = section.get("type", kind.default_choice_name())
            kind = kind.get_known_choices().get(str(choice), kind)
        fields += dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {f.name for f in fields if f.name != _LEVANTERS_KEY or "Backend" not in str(f.type)}


def _levanters_names() -> list[str]:
    # Imported late: `enable` loads this module, and must work without Levanter.
    from levanter.layers.attention import AttentionBackend as Levanters

    return [backend.value for backend in Levanters]


def _is_ours(value: object) -> bool:
    """Whether a value of Levanter's own key was meant for ours."""
    if not isinstance(value, str):
        return isinstance(value, list)
    names = [*AttentionBackend, *_levanters_names()]
    close = difflib.get_close_matches(value.strip().lower(), names, 1)
    return "," in value or (bool(close) and close[0] not in _levanters_names())


def _read(key: str, place: str, value: Any) -> Any:
    if key == PRECISE_GRADIENTS and str(value).strip().lower() in ("none", "null", "auto"):
        return None  # as in a dumped config
    if key not in (BACKEND, CONTEXT_STRATEGY):
        return _flag(place, value)
    if key == BACKEND:
        _check_backend(place, value)
    try:
        return request.parse(value) if key == BACKEND else ContextStrategy.parse(value)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None


def _check_backend(place: str, value: Any) -> None:
    if value is None:
        raise ConfigError(
            f"{place} is empty. Fix: name one of {', '.join(AttentionBackend)}, "
            "or remove the key to run stock Levanter"
        )
    for name in value if isinstance(value, list) else str(value).split(","):
        if (cleaned := str(name).strip().lower()) in _levanters_names():
            raise ConfigError(
                f"{place} is {cleaned!r}, which names one of Levanter's own backends. Fix: set "
                f"`{BACKEND}: levanter` and `model.{_LEVANTERS_KEY}: {cleaned}`, "
                f"or name one of {', '.join(AttentionBackend)}"
            )


def _flag(place: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "yes", "on", "1"):
        return True
    if text in ("false", "no", "off", "0"):
        return False
    raise ConfigError(f"{place} must be true or false, got {value!r}")


def _one_value(key: str, by_place: dict[str, Any]) -> Any:
    if f"--{key}" in by_place:
        return by_place[f"--{key}"]
    if len(set(by_place.values())) > 1:
        listed = " and ".join(f"{place} is {value}" for place, value in by_place.items())
        raise ConfigError(f"{listed}. Fix: keep only {key}, at the top level")
    return next(iter(by_place.values()), None)

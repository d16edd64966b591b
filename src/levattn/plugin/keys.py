"""Reads our keys out of a Levanter config, in the places and spellings that people use."""

import dataclasses
import difflib
from typing import Any

from levattn import request
from levattn.request import AttentionBackend, ContextStrategy, Request
from levattn.settings import Settings

BACKEND = "attention_backend"
DETERMINISTIC = "attention_deterministic"
PRECISE_GRADIENTS = "attention_precise_gradients"
CONTEXT_STRATEGY = "attention_context_strategy"
OPTIONS = (DETERMINISTIC, PRECISE_GRADIENTS, CONTEXT_STRATEGY)
SECTIONS = ("model", "trainer")
"""The keys belong at the top level, but mean the same under these."""

_LEVANTERS_KEY = "attn_backend"
_LEVANTERS_SWITCHES = (_LEVANTERS_KEY, "use_flash_attention", "attention_implementation")


class ConfigError(ValueError):
    """The config's attention settings cannot be obeyed. The message says what to change."""


def keyword(key: str) -> str:
    """The name of one of `OPTIONS` in `levattn.enable` and in `Settings`."""
    return key.removeprefix("attention_")


def from_command_line(key: str) -> str:
    """The name under which `take` expects an override of `key`."""
    return f"--{key}"


def take(
    raw: dict[str, Any], stock_keys: set[str], default: Request | None = None
) -> Settings | None:
    """Removes our keys from a config that is not yet decoded. None if it asks for nothing."""
    found = _pop_keys(raw, stock_keys)
    readers = {BACKEND: _request, CONTEXT_STRATEGY: _strategy}
    values = {
        key: _one_value(key, {at: readers.get(key, _flag)(at, x) for at, x in places.items()})
        for key, places in found.items()
    }
    wanted = values[BACKEND] or default
    options = {key: values[key] for key in OPTIONS if values[key] not in (None, False, "auto")}
    for key, value in options.items():
        _needs_our_backends(f"{key} is {str(value).lower()}", wanted)
    if wanted is None:
        return None
    return Settings(wanted, **{keyword(key): value for key, value in options.items()})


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
        if value not in (field.default, None, True, "default"):
            raise ConfigError(
                f"{BACKEND} is {wanted}, but model.{field.name} is {str(value).lower()}, which "
                f"picks one of Levanter's own. Fix: remove model.{field.name}, or set "
                f"`{BACKEND}: levanter` to use it"
            )


def _pop_keys(raw: dict[str, Any], stock_keys: set[str]) -> dict[str, dict[str, Any]]:
    """For each of our keys, its values by the place where they stood."""
    found: dict[str, dict[str, Any]] = {key: {} for key in (BACKEND, *OPTIONS)}
    for key, places in found.items():
        if (place := from_command_line(key)) in raw:
            places[place] = raw.pop(place)

    sections = {"": raw} | {f"{s}.": raw[s] for s in SECTIONS if isinstance(raw.get(s), dict)}
    for prefix, section in sections.items():
        for written in list(section):
            if not prefix and written in stock_keys:
                continue
            # Levanter joins the files of --configs, which leaves a byte-order mark on a key.
            key = str(written).lstrip("\ufeff").strip().lower().replace("-", "_")
            if key == _LEVANTERS_KEY and (prefix != "model." or _is_ours(section[written])):
                key = BACKEND
            if key in found:
                found[key][f"{prefix}{written}"] = section.pop(written)
            elif key != _LEVANTERS_KEY and (
                close := difflib.get_close_matches(key, found, 1, 0.85)
            ):
                raise ConfigError(f"There is no key {prefix}{written}. Did you mean {close[0]}?")
    return found


def _levanters_names() -> list[str]:
    # Imported late, as this module loads in the middle of Levanter's own imports.
    from levanter.layers.attention import AttentionBackend as Levanters

    return [backend.value for backend in Levanters]


def _is_ours(value: object) -> bool:
    """Whether a value of Levanter's own key was meant for ours."""
    if not isinstance(value, str):
        return isinstance(value, list)
    names = [*AttentionBackend, *_levanters_names()]
    close = difflib.get_close_matches(value.strip().lower(), names, 1)
    return "," in value or (bool(close) and close[0] not in _levanters_names())


def _request(place: str, value: Any) -> Request:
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
    try:
        return request.parse(value)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None


def _strategy(place: str, value: object) -> ContextStrategy:
    try:
        return ContextStrategy.parse(value)
    except ValueError as error:
        raise ConfigError(f"{place}: {error}") from None


def _flag(place: str, value: object) -> bool:
    text = str(value).strip().lower()
    if text in ("true", "yes", "on", "1"):
        return True
    if text in ("false", "no", "off", "0"):
        return False
    raise ConfigError(f"{place} must be true or false, got {value!r}")


def _one_value(key: str, by_place: dict[str, Any]) -> Any:
    if from_command_line(key) in by_place:
        return by_place[from_command_line(key)]
    if len(set(by_place.values())) > 1:
        listed = " and ".join(f"{place} is {value}" for place, value in by_place.items())
        raise ConfigError(f"{listed}. Fix: keep only {key}, at the top level")
    return next(iter(by_place.values()), None)

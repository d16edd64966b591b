"""Adds our keys to every config that `levanter.config.main` parses. It touches no device."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import draccus
from draccus.argparsing import ArgumentParser

import levattn
from levattn import settings
from levattn.plugin import keys
from levattn.request import AttentionBackend
from levattn.settings import Settings

_HELP = {
    keys.BACKEND: f"One of {', '.join(AttentionBackend)}, or a list of them, best first. "
    "Without it, attention is stock Levanter's.",
    keys.DETERMINISTIC: "true: attention's gradients have equal bits on repeats.",
}

_parsed: Settings | None = None
"""What the last config with our keys enabled."""


def install() -> None:
    """Call it once `levanter.config` has been imported."""
    # Not by attribute: the start-up hook calls this before the import statement has finished.
    vars(sys.modules["levanter.config"])["parse"] = parse


def parse(
    config_class: type,
    config_path: Path | str | None = None,
    args: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """`draccus.parse`, which also reads our keys and enables what they ask for.

    A config without them comes back as an instance of `config_class` itself.
    """
    stock_keys = {field.name for field in dataclasses.fields(config_class)}
    if stock_keys & _HELP.keys():  # the program has its own use for the name
        return draccus.parse(config_class, config_path, args, **options)

    parser = ArgumentParser(config_class, config_path, **options)
    _add_options(parser.parser)
    parser.config_class = dict  # we decode it ourselves, once our keys are out
    raw = parser.parse_args(args)
    asked = keys.take(raw, stock_keys)
    config = draccus.decode(config_class, raw)
    if asked is None or asked.request is None:
        if settings.current() is _parsed:  # an earlier config's, not a call of `levattn.enable`
            settings.replace(Settings())
        return config

    keys.check_model(getattr(config, "model", None), asked.request)
    # Plain strings: draccus dumps an enum as a Python tag that it cannot load again.
    names = [backend.value for backend in asked.request.backends]
    state = vars(config) | {
        keys.BACKEND: names[0] if len(names) == 1 else names,
        keys.DETERMINISTIC: asked.deterministic,
    }
    _enable(state)
    return _instantiate(config_class, state)


def _add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("levattn")
    for key, text in _HELP.items():
        destination = keys.from_command_line(key)
        group.add_argument(f"--{key}", dest=destination, metavar="VALUE", help=text)
        aliases = [f"--{key.replace('_', '-')}", *(f"--{s}.{key}" for s in keys.SECTIONS)]
        group.add_argument(*aliases, dest=destination, help=argparse.SUPPRESS)


def _enable(state: dict[str, Any]) -> None:
    from levattn.plugin import reporting  # a run without our keys loads none of the rest

    global _parsed
    levattn.enable(state[keys.BACKEND], deterministic=state[keys.DETERMINISTIC])
    reporting.warn_at_exit_if_unused()
    _parsed = settings.current()


@functools.cache
def _with_keys(stock: Any) -> Any:
    """A subclass with our keys as fields, so that they show in the config that Levanter logs."""
    return dataclasses.make_dataclass(
        stock.__name__,
        [
            (keys.BACKEND, str | list[str], dataclasses.field(default="auto", kw_only=True)),
            (keys.DETERMINISTIC, bool, dataclasses.field(default=False, kw_only=True)),
        ],
        bases=(stock,),
        namespace={"__reduce__": lambda self: (_unpickle, (stock, vars(self)))},
        frozen=stock.__dataclass_params__.frozen,
    )


def _instantiate(stock: Any, state: dict[str, Any]) -> Any:
    """Skips `__init__`: the stock class's `__post_init__` has run on these values already."""
    config = object.__new__(_with_keys(stock))
    vars(config).update(state)
    return config


def _unpickle(stock: type, state: dict[str, Any]) -> Any:
    """A config that is sent to a worker takes its keys along."""
    if settings.current().request is None:
        _enable(state)
    return _instantiate(stock, state)

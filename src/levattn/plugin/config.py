"""Adds our keys to every config that `levanter.config.main` parses. It touches no device."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import draccus
from draccus.argparsing import ArgumentParser

from levattn import settings
from levattn.plugin import carrier, keys
from levattn.request import AttentionBackend, ContextStrategy

_HELP = {
    keys.BACKEND: f"One of {', '.join(AttentionBackend)}, or a list of them, best first. "
    "Without it, attention is stock Levanter's.",
    keys.DETERMINISTIC: "true: attention's gradients have equal bits on repeats.",
    keys.PRECISE_GRADIENTS: "true: they stay accurate when one key has nearly all the weight.",
    keys.CONTEXT_STRATEGY: f"How context shards share a row: one of {', '.join(ContextStrategy)}.",
}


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
    carrier.forget()
    from_environment = None if settings.enabled() else settings.current().request
    asked = keys.take(raw, stock_keys, from_environment)
    config = draccus.decode(config_class, raw)
    return config if asked is None else _arrive(carrier.with_keys(config, asked))


def _add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("levattn")
    for key, text in _HELP.items():
        destination = keys.from_command_line(key)
        group.add_argument(f"--{key}", dest=destination, metavar="VALUE", help=text)
        aliases = [f"--{key.replace('_', '-')}", *(f"--{s}.{key}" for s in keys.SECTIONS)]
        group.add_argument(*aliases, dest=destination, help=argparse.SUPPRESS)


def _arrive(config: Any) -> Any:
    from levattn.plugin import reporting  # a run without our keys loads none of the rest

    carrier.adopt(config)
    reporting.warn_at_exit_if_unused()
    return config


def _unpickle(stock: type, state: dict[str, Any]) -> Any:
    """A config that is sent to a worker takes its keys along."""
    config = carrier.instantiate(stock, state)
    return config if carrier.is_enabled_by_a_call() else _arrive(config)

"""Adds our keys to every config that `levanter.config.main` parses. It touches no device."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import draccus
from draccus.argparsing import ArgumentParser

from levattn import settings
from levattn.plugin import config as configs
from levattn.plugin import keys, runs
from levattn.request import AttentionBackend, ContextStrategy

_HELP = {
    keys.BACKEND: f"One of {', '.join(AttentionBackend)}, or a list of them, best first. "
    "Without it, attention is stock Levanter's.",
    keys.DETERMINISTIC: "true: attention's gradients have equal bits on repeats.",
    keys.PRECISE_GRADIENTS: "Unset, gradients stay accurate when one key has most of the weight, "
    "if the backend can. true demands that, and false turns it off.",
    keys.CONTEXT_STRATEGY: f"How context shards share a row: one of {', '.join(ContextStrategy)}.",
}


def parse(
    stock: Callable[..., Any],
    config_class: type,
    config_path: Path | str | None = None,
    args: Sequence[str] | None = None,
    **options: Any,
) -> Any:
    """`draccus.parse`, which also reads our keys and starts a run with them.

    A config without them comes back as an instance of `config_class` itself.
    """
    if {field.name for field in dataclasses.fields(config_class)} & _HELP.keys():
        config = stock(config_class, config_path, args, **options)  # the name is the program's own
    else:
        parser = ArgumentParser(config_class, config_path, **options)
        _add_options(parser.parser)
        parser.config_class = dict  # we decode it ourselves, once our keys are out
        raw = parser.parse_args(args)
        asked = keys.take(
            raw, config_class, None if settings.enabled() else settings.from_environment()
        )
        config = draccus.decode(config_class, raw)
        config = config if asked is None else configs.with_keys(config, asked)
    runs.start_program(configs.settings_of(config))
    return config


def _add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("levattn")
    group.conflict_handler = "error"  # draccus would let ours replace a section's own option
    for key, text in _HELP.items():
        destination = f"--{key}"  # tells it from the file's
        group.add_argument(f"--{key}", dest=destination, metavar="VALUE", help=text)
        for alias in (f"--{key.replace('_', '-')}", *(f"--{s}.{key}" for s in keys.SECTIONS)):
            with contextlib.suppress(argparse.ArgumentError):
                group.add_argument(alias, dest=destination, help=argparse.SUPPRESS)

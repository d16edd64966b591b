"""Reads a config as its Levanter program does, and finds the model that the program would build."""

import argparse
import contextlib
import importlib
import typing
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from levattn.cli import MAINS, UsageError
from levattn.objection import quote


def read(options: argparse.Namespace) -> Any:
    name, main = options.config, options.main or "train_lm"
    if not urllib.parse.urlparse(name).scheme:
        if not Path(name).is_file():
            raise UsageError(f"there is no config file {name}")
        if not Path(name).read_bytes().strip():  # draccus would fail with a bare AttributeError
            raise UsageError(f"{name} is empty. Fix: name a Levanter config")
    try:
        config = _parse(main, name, options.overrides)
    except Exception as error:  # YAML, draccus and each config class have their own
        cause = f" ({quote(error.__cause__)})" if error.__cause__ else ""
        others = _mains_that_read(name) if "are not valid for" in str(error) else []
        fix = f". It suits {' or '.join(others)}. Fix: pass --main {others[0]}" if others else ""
        raise UsageError(f"cannot read {name}: {quote(error)}{cause}{fix}") from error
    if options.main is None and _could_be_lora(config):
        raise UsageError(
            f"{name} names a checkpoint and no model, as a config for lora_lm does. train_lm would "
            "load it into the default Llama. Fix: pass --main lora_lm, or --main train_lm"
        )
    return config


def model_of(config: Any) -> Any:
    """Its config. That of a Hugging Face checkpoint is downloaded."""
    from levanter.compat.hf_checkpoints import RepoRef
    from levanter.models.lm_model import LmConfig
    from transformers import AutoConfig

    if (named := _checkpoint_with_the_shape(config)) is None:
        return config.model
    source = RepoRef.from_string(named) if isinstance(named, str) else named
    found = AutoConfig.from_pretrained(source.model_name_or_path, revision=source.revision)
    if hasattr(config, "model"):
        return config.model.from_hf_config(found)
    kinds = LmConfig.get_known_choices()
    if (kind := kinds.get({"qwen2": "qwen"}.get(found.model_type, found.model_type))) is None:
        raise UsageError(f"{named} is of the type {found.model_type}, which Levanter does not have")
    return kind.from_hf_config(found)


def _checkpoint_with_the_shape(config: Any) -> Any:
    if not hasattr(config, "model"):
        return config.initialize_from_hf
    if getattr(config, "initialize_from_hf", False) and config.use_hf_model_config:
        given = config.initialize_from_hf
        return given if isinstance(given, str) else config.model.reference_checkpoint
    if getattr(config, "checkpoint_is_hf", False):
        return config.checkpoint_path
    return getattr(config, "hf_checkpoint", None)


def _could_be_lora(config: Any) -> bool:
    from levanter.models.llama import LlamaConfig

    named = isinstance(config.initialize_from_hf, str) and not config.use_hf_model_config
    return named and config.model == LlamaConfig()


def _parse(main: str, name: str, overrides: Sequence[str] = ()) -> Any:
    import levanter.config

    import levattn.plugin  # noqa: F401  the start-up hook may be off

    program = importlib.import_module(f"levanter.main.{main}")

    def keep(config: Any) -> Any:
        return config

    keep.__annotations__["config"] = typing.get_type_hints(program.main)["config"]
    return levanter.config.main(keep, args=["--config", name, *overrides])()


def _mains_that_read(name: str) -> list[str]:
    found = []
    for main in MAINS:
        with contextlib.suppress(Exception):
            _parse(main, name)
            found.append(main)
    return found

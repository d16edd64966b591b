"""Where the settings change: in `enable`, and where a run starts."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from levattn import jax_private, settings
from levattn.objection import warn_once
from levattn.plugin import config as configs
from levattn.request import RequestLike
from levattn.selection import ranks
from levattn.settings import Settings

_programs: list[Settings | None] = []
"""For each call of `levanter.config.main` that has not returned, the keys that it has parsed."""
_trainers = 0
"""How many trainer configs this process has initialized."""


def enable(
    backend: RequestLike = "auto",
    *,
    deterministic: bool = False,
    precise_gradients: bool | None = None,
    context_strategy: str = "auto",
) -> None:
    """Does what `attention_backend` and the other YAML keys do.

    It may be called again; jitted functions then trace anew. It touches no device before
    `jax.distributed.initialize`. In a run of several processes, call it on each.
    """
    settings.enable(Settings.parse(backend, deterministic, precise_gradients, context_strategy))
    _announce()


def start_program(own: Settings | None) -> None:
    """With the keys of a config that was just parsed."""
    if _programs:
        _programs[-1] = own
    _start(own)


def main(stock: Callable[..., Any], fn: Any = None, **options: Any) -> Any:
    program = stock(fn, **options)

    @functools.wraps(program)
    def run(*args: Any, **kwargs: Any) -> Any:
        _programs.append(None)
        try:
            return program(*args, **kwargs)
        finally:
            _programs.pop()

    return program if fn is None else run  # as a decorator with options, it calls us again


def initialize(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    configs.mark_trainers(config)  # a field may have been assigned since
    _start(configs.settings_of(config) or configs.settings_of(getattr(config, "trainer", None)))
    result = stock(config, *args, **kwargs)
    # A checkpoint's own shape is not known yet. `levattn explain` reads it.
    if settings.current().request is not None and not getattr(config, "use_hf_model_config", False):
        from levattn.plugin import advice

        if (text := advice.on_saving(config, getattr(config, "model", None))) and (
            jax.process_index() == 0
        ):
            warn_once(text)
    return result


def initialize_trainer(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """Also stops all ranks if their settings differ. One that has none would never find out."""
    global _trainers
    _trainers += 1
    had_joined = ranks.are_several()
    _start(configs.settings_of(config))
    _report_start()
    result = stock(config, *args, **kwargs)
    if ranks.are_several():
        folder, everyone = f"runs/{_trainers}", range(jax.process_count())
        # Ranks that joined in there have reported by now: JAX's backend starts on all together.
        if had_joined and settings.current().request is not None:
            ranks.wait(lambda: sorted({*everyone} - {*ranks.read(folder)}), "start its run")
        silent = {} if had_joined else dict.fromkeys(everyone, str(Settings()))
        ranks.require_equal(silent | ranks.read(folder))
    return result


def initialize_distributed(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    _report_start()
    if settings.current().request is not None:
        _announce(expects_calls=settings.current() != settings.enabled())


def _report_start() -> None:
    if ranks.are_several():
        rank = jax_private.distributed.process_id  # `jax.process_index` would start the backend
        ranks.write(f"runs/{_trainers}", str(settings.current()), rank)


def _start(own: Settings | None) -> None:
    own = own or (_programs[-1] if _programs else None)
    settings.start_run(own)
    if settings.current().request is not None:
        _announce(expects_calls=own is not None)
    elif "levattn.selection.agreement" in sys.modules and ranks.are_several():
        ranks.write("settings", str(Settings()))  # in place of an earlier run's


def _announce(*, expects_calls: bool = False) -> None:
    from levattn.plugin import reporting  # a run without our keys loads none of the rest
    from levattn.selection import agreement

    reporting.follow_decisions(expects_calls=expects_calls)
    agreement.announce()

"""The settings in force. They change in `levattn.enable` and where a run starts, and nowhere else.

They are part of every jit cache key: a plain global would leave cached traces stale.
"""

import os
from dataclasses import dataclass, fields, replace

import jax

from levattn.objection import warn_once
from levattn.request import ContextStrategy, Request, RequestLike, parse

VARIABLE = "LEVATTN_BACKEND"

_in_force = jax.make_user_context(None)
using = _in_force
"""`with using(settings):` holds for this thread, within the block."""
_enabled: "Settings | None" = None
_unstarted: "Settings | None" = None

dry_running = jax.make_user_context(None)
"""Set while `serve.dry_run` collects decisions."""


@dataclass(frozen=True)
class Settings:
    """With no request, Levanter's calls are left alone."""

    request: Request | None = None
    deterministic: bool = False
    context_strategy: ContextStrategy = ContextStrategy.AUTO
    precise_gradients: bool | None = None

    @staticmethod
    def parse(
        backend: RequestLike,
        deterministic: bool,
        precise_gradients: bool | None,
        context_strategy: str,
    ) -> "Settings":
        """From the arguments of `enable` or `configure`."""
        flags = {"deterministic": deterministic, "precise_gradients": precise_gradients}
        for name, flag in flags.items():
            if not isinstance(flag, bool) and (name, flag) != ("precise_gradients", None):
                raise TypeError(f"{name} must be True or False, got {flag!r}.")
        strategy = ContextStrategy.parse(context_strategy)
        return Settings(parse(backend), deterministic, strategy, precise_gradients)

    def __str__(self) -> str:
        """The request, and every other setting that is not at its default."""
        changed = [
            f"{field.name}={value}"
            for field in fields(self)
            if field.name != "request" and (value := getattr(self, field.name)) != field.default
        ]
        return f"{self.request or 'no backend'}" + (f" ({', '.join(changed)})" if changed else "")


def current() -> Settings:
    return _in_force.value or Settings(from_environment())


def for_call(backend: RequestLike | None, context_strategy: str | None = None) -> Settings:
    """The current ones, with what a call's own keywords override."""
    now = current()
    wanted = now.request if backend is None else parse(backend)
    strategy = now.context_strategy if context_strategy is None else context_strategy
    return replace(now, request=wanted, context_strategy=ContextStrategy.parse(strategy))


def enabled() -> Settings | None:
    """Those of a run whose config has no keys. They outrank the environment."""
    return _enabled


def from_environment() -> Request | None:
    text = os.environ.get(VARIABLE, "").strip("\"' ")
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None


def enable(new: Settings | None) -> None:
    """For every thread, from now on. None leaves it to the environment."""
    global _enabled
    _enabled = new
    _in_force.set_global(new)


def start_run(own: Settings | None) -> None:
    """For every thread, until the next run. `own` is what the run's config carries."""
    global _unstarted
    _unstarted = None if own else _unstarted
    _in_force.set_global(own or _enabled)


def expect_run(own: Settings | None) -> None:
    """Notes that a config with these settings was made or has arrived. It changes none."""
    global _unstarted
    _unstarted = None if own == current() else own


def warn_of_unstarted() -> None:
    """For when attention is used and that config has started no run: its program may never."""
    if _unstarted not in (None, current()):
        warn_once(
            f"a config asks for attention_backend {_unstarted}, but no run has started with it, so "
            f"attention is {current().request or 'stock'}. Fix: if this is that config's run, "
            "begin it with levanter.trainer.initialize(config), or call levattn.enable"
        )

"""What `levattn.enable` set. It is part of every jit cache key: a plain global would leave cached
traces stale."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields

import jax

from levattn.request import AUTO, ContextStrategy, Request, parse

VARIABLE = "LEVATTN_BACKEND"

_enabled = jax.make_user_context(None)

rehearsal = jax.make_user_context(None)
"""Set while `dispatch.rehearse` collects decisions."""


@dataclass(frozen=True)
class Settings:
    """With no request, Levanter's calls are left alone."""

    request: Request | None = None
    deterministic: bool = False
    context_strategy: ContextStrategy = ContextStrategy.AUTO
    precise_gradients: bool = False

    def __str__(self) -> str:
        """The request, and every other setting that is not at its default."""
        changed = [
            f"{field.name}={value}"
            for field in fields(self)
            if field.name != "request" and (value := getattr(self, field.name)) != field.default
        ]
        return f"{self.request or AUTO}" + (f" ({', '.join(changed)})" if changed else "")


def current() -> Settings:
    return enabled() or Settings(_from_environment(os.environ.get(VARIABLE, "")))


def enabled() -> Settings | None:
    """What a key or a call has set, which outranks the environment."""
    return _enabled.value


@functools.cache
def _from_environment(text: str) -> Request | None:
    try:
        return parse(text.strip("\"' ")) if text.strip("\"' ") else None
    except ValueError as error:
        raise ValueError(f"{VARIABLE}: {error}") from None


def replace(new: Settings | None) -> None:
    """For every thread, from now on. None leaves it to the environment."""
    _enabled.set_global(new)


@contextmanager
def using(new: Settings) -> Iterator[None]:
    """For this thread, within the block."""
    with _enabled(new):
        yield

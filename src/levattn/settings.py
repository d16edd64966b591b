"""What `levattn.enable` set. It is part of every jit cache key: a plain global would leave cached
traces stale."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from levattn.request import Request

_enabled = jax.make_user_context(None)

rehearsal = jax.make_user_context(None)
"""Set while `dispatch.rehearse` collects decisions."""


@dataclass(frozen=True)
class Settings:
    """With no request, Levanter's calls are left alone."""

    request: Request | None = None
    deterministic: bool = False


def current() -> Settings:
    return _enabled.value or Settings()


def replace(new: Settings) -> None:
    """For every thread, from now on."""
    _enabled.set_global(new)


@contextmanager
def using(new: Settings) -> Iterator[None]:
    """For this thread, within the block."""
    with _enabled(new):
        yield

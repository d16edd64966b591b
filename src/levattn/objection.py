"""What a decision says: why a backend cannot serve a call, and how a mesh cuts it."""

import functools
import logging
from dataclasses import dataclass
from typing import NamedTuple

_LONGEST_QUOTE = 500


@dataclass(frozen=True)
class Objection:
    reason: str
    """Quotes the offending value, and reads on from the backend's name: "needs ..., got ..."."""
    fix: str = ""
    """Empty if only another backend will do."""

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.fix}" if self.fix else self.reason


@functools.cache
def warn_once(message: str) -> None:
    logging.getLogger("levattn").warning("levattn: %s", message)


def quote(error: BaseException) -> str:
    """The error on one line, to stand inside a reason."""
    message = " ".join(str(error).split())
    if len(message) > _LONGEST_QUOTE:
        message = message[:_LONGEST_QUOTE] + " ..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


class Remarks(NamedTuple):
    """What the log says of how a call is cut over a mesh."""

    strategy: str | None = None
    """How the context shards work together, and why."""
    waste: Objection | None = None
    """Why several devices do the same work, if they do."""


NO_REMARKS = Remarks()

"""One reason why a backend cannot serve a call."""

from dataclasses import dataclass

_LONGEST_QUOTE = 500


@dataclass(frozen=True)
class Objection:
    reason: str
    """Quotes the offending value, and reads on from the backend's name: "needs ..., got ..."."""
    fix: str = ""
    """Empty if only another backend will do."""

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.fix}" if self.fix else self.reason


def quote(error: BaseException) -> str:
    """The error on one line, to stand inside a reason."""
    message = " ".join(str(error).split())
    if len(message) > _LONGEST_QUOTE:
        message = message[:_LONGEST_QUOTE] + " ..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__

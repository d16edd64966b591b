"""One reason why a backend cannot serve a call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Objection:
    reason: str
    """Quotes the offending value, and reads on from the backend's name: "needs ..., got ..."."""
    fix: str

    def __str__(self) -> str:
        return f"{self.reason}. Fix: {self.fix}"

"""One line of `doctor`'s report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    topic: str
    summary: str
    state: str = "ok"
    """A word for scripts. Anything but "ok" comes with problems, unless nothing needs mending."""
    problems: list[str] = field(default_factory=list)
    """Each a reason with its fix."""

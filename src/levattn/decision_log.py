"""The public face of the decision log."""

from levattn.selection.log import add_listener, decisions, logger, remove_listener, reset

__all__ = ["add_listener", "decisions", "logger", "remove_listener", "reset"]

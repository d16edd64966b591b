"""Which backend serves a call: the pure choice, and the probe, agreement and log around it."""

from levattn.selection.choice import BackendUnavailableError, Decision, select

__all__ = ["BackendUnavailableError", "Decision", "select"]

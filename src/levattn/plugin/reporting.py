"""Puts decisions into Levanter's tracker, and warns of a key that no call ever met."""

import atexit
import functools
import sys

import levanter.tracker

from levattn import settings
from levattn.selection import Decision, log

_routed = False


def note_call() -> None:
    global _routed
    _routed = True


def update_summary(_: Decision) -> None:
    """A run may make several distinct calls, so each decision rewrites the whole summary."""
    try:
        tracker = levanter.tracker.current_tracker()
    except RuntimeError:  # a model used outside a run has no tracker
        return
    decisions = log.decisions()
    backends = dict.fromkeys(str(decision.backend) for decision in decisions)
    tracker.log_summary(
        {
            "attention/backend": ", ".join(backends),
            "attention/decisions": "\n".join(map(str, decisions)),
        }
    )


@functools.cache
def warn_at_exit_if_unused() -> None:
    atexit.register(_warn_if_unused)


def _warn_if_unused() -> None:
    wanted, crashed = settings.current().request, hasattr(sys, "last_exc")
    if wanted is not None and not (_routed or crashed or log.decisions()):
        log.logger.warning(
            "levattn: attention_backend is %s, but no attention call was routed, so it had no "
            "effect. A model that calls none of Levanter's attention functions "
            "is not routed. Fix: remove the key",
            wanted,
        )

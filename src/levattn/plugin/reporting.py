"""Puts decisions into Levanter's tracker, and warns of a key that no call ever met."""

import atexit
import sys

from levattn import decision_log, settings


def follow_decisions(*, expects_calls: bool = False) -> None:
    """With `expects_calls`, it is a mistake if the process ends before the next call of this."""
    decision_log.add_listener(_update_summary)
    atexit.unregister(_warn_if_unused)
    if expects_calls:
        atexit.register(_warn_if_unused)


def _update_summary(_: object) -> None:
    """A run may make several distinct calls, so each decision rewrites the whole summary."""
    try:
        tracker = sys.modules["levanter.tracker"].current_tracker()
    except (KeyError, RuntimeError):  # a model used outside a run has no tracker
        return
    decisions = decision_log.decisions()
    backends = dict.fromkeys(str(decision.backend) for decision in decisions)
    tracker.log_summary(
        {
            "attention/backend": ", ".join(backends),
            "attention/decisions": "\n".join(map(str, decisions)),
        }
    )


def _warn_if_unused() -> None:
    wanted, crashed = settings.current().request, hasattr(sys, "last_exc")
    if wanted is not None and not (crashed or decision_log.decisions()):
        decision_log.logger.warning(
            "levattn: attention_backend is %s, but no attention call was routed, so it had no "
            "effect. A model that calls none of Levanter's attention functions "
            "is not routed. Fix: remove the key",
            wanted,
        )

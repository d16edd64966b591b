"""Tells the user about each distinct decision, once."""

import logging
import sys
from collections.abc import Callable

from levattn.backends import install
from levattn.request import AttentionBackend
from levattn.selection.decision import Decision

Listener = Callable[[Decision], None]

logger = logging.getLogger("levattn")
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)  # the root logger's default, WARNING, would hide the choice

_seen: dict[Decision, Decision] = {}
_listeners: list[Listener] = []


def record(decision: Decision) -> None:
    if _seen.setdefault(decision, decision) is not decision:  # atomic, as threads may trace too
        return
    _log(decision)
    for listener in tuple(_listeners):
        listener(decision)


def decisions() -> list[Decision]:
    """The distinct decisions so far, oldest first."""
    return list(_seen)


def reset() -> None:
    """Forgets the decisions so far, so that each is reported again."""
    _seen.clear()


def add_listener(listener: Listener) -> None:
    """`listener` is called at trace time with each new decision. Adding it twice is harmless."""
    if listener not in _listeners:
        _listeners.append(listener)


def remove_listener(listener: Listener) -> None:
    _listeners.remove(listener)


def _log(decision: Decision) -> None:
    level = (
        logging.WARNING if decision.remarks.waste or _is_slow_fallback(decision) else logging.INFO
    )
    if logger.hasHandlers():
        logger.log(level, "%s", decision)
    elif logger.isEnabledFor(level):
        print(decision, file=sys.stderr)  # with logging not set up, Python drops INFO records


def _is_slow_fallback(decision: Decision) -> bool:
    machine, chosen = decision.environment, decision.implementation
    if not decision.passed_over or chosen is None:
        return False
    loses_flash = AttentionBackend.FLASH in dict(decision.passed_over)
    if machine.platform == "cuda" and loses_flash and install.is_broken(machine):
        return True
    if chosen.backend is AttentionBackend.REFERENCE:
        return machine.platform != "cpu" or machine.idle_gpu is not None
    return chosen is decision.stock

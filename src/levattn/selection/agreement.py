"""Makes all processes of a run take the same backend. Ranks that differ can hang for hours.

Each rank publishes its `Environment` once, when it joins the run, in the key-value store of JAX's
coordinator. Selection is pure, so from then on any rank can work out the common choice alone, and
it does not matter which ranks trace which functions.
"""

import dataclasses
import functools
import time
from collections.abc import Mapping, Sequence

import jax

from levattn import jax_private, settings
from levattn.machines import detection
from levattn.machines.environment import Environment
from levattn.objection import Objection, warn_once
from levattn.selection import probe
from levattn.selection.choice import Candidate, Question, candidates, select
from levattn.selection.decision import Decision

WAIT_SECONDS = 40.0
"""For the other ranks' reports. It leaves time to stop a misconfigured run within a minute."""

_FOLDER = "levattn/environment/"
_REQUESTS = "levattn/request/"
_RANKS_NAMED = 8


def needed() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def own_machine() -> Environment:
    """The one that the ranks report: that of JAX's default backend."""
    with jax.default_device(None):
        return detection.current()


def decide(question: Question, machines: Mapping[int, Environment]) -> Decision:
    """The best implementation that every rank's machine can run. Pure.

    The lowest rank's order of preference holds, and an objection that only some ranks have names
    them.
    """
    ranks = _by_value(machines)
    offers = {machine: candidates(question, machine) for machine in ranks}

    def for_all(candidate: Candidate) -> Candidate:
        wanted = candidate.implementation
        absent = [Objection(f"has no {wanted.name} kernel")]
        objectors: dict[Objection, list[int]] = {}
        for machine, offered in offers.items():
            own = next((c.objections for c in offered if c.implementation is wanted), absent)
            for objection in own:
                objectors.setdefault(objection, []).extend(ranks[machine])
        found = [
            Objection(f"on {_name(who)}: {x.reason}", x.fix) if len(who) < len(machines) else x
            for x, who in objectors.items()
        ]
        return dataclasses.replace(candidate, objections=tuple(found))

    first = next(iter(ranks))
    return select(question, first, [for_all(candidate) for candidate in offers[first]])


def check_requests(requests: Mapping[int, str]) -> None:
    if len(ranks := _by_value(requests)) > 1:
        listed = ", and ".join(f"{_name(who)} for {wanted}" for wanted, who in ranks.items())
        raise ValueError(
            f"levattn: the ranks would compile different programs, as they ask for different "
            f"attention: {listed}. Fix: give all the same config, and the same {settings.VARIABLE}"
        )


def _by_value[Value](values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """The ranks that have each value, from the lowest rank's on."""
    ranks: dict[Value, list[int]] = {}
    for rank in sorted(values):
        ranks.setdefault(values[rank], []).append(rank)
    return ranks


@functools.cache
def machines() -> dict[int, Environment]:
    """The environment of each rank that has published one."""
    publish()
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        entries = _read(_FOLDER)
        if len(entries) == jax.process_count() or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    check_requests(_read(_REQUESTS))
    found = {rank: Environment.from_json(text) for rank, text in entries.items()}
    if silent := [rank for rank in range(jax.process_count()) if rank not in found]:
        warn_once(
            f"heard nothing from {_name(silent)} in {WAIT_SECONDS:.0f} s, so the choice may not "
            "suit all ranks. Fix: set attention_backend, or call levattn.enable, on every rank"
        )
    return found


def publish() -> None:
    """Reports this rank once the run has begun, and touches nothing before."""
    if needed():
        _publish()


@functools.cache
def _publish() -> None:
    here, asked = probe.with_all_done(own_machine()), str(settings.current())
    for folder, text in ((_REQUESTS, asked), (_FOLDER, here.to_json())):
        key = f"{folder}{jax.process_index()}"
        jax_private.coordinator.key_value_set(key, text, allow_overwrite=True)  # after a restart


def _read(folder: str) -> dict[int, str]:
    entries = jax_private.coordinator.key_value_dir_get(folder)
    return {int(key.rpartition("/")[2]): text for key, text in entries}


def _name(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:_RANKS_NAMED]))
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}{more}"

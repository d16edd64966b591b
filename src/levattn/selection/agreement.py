"""Makes all processes of a run take the same backend. Ranks that differ can hang for hours.

Each rank publishes its `Environment` once, when it joins the run, in the key-value store of JAX's
coordinator. Selection is pure, so from then on any rank can work out the common choice alone, and
it does not matter which ranks trace which functions.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from levattn import settings
from levattn.backends import BACKENDS
from levattn.backends.flash import families
from levattn.machines import detection
from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import LLAMA_LAYER
from levattn.request import AttentionBackend, Request
from levattn.selection import log, probe
from levattn.selection.choice import Decision, select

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


def is_spokesman() -> bool:
    """Whether this rank logs what all have decided."""
    return not needed() or jax.process_index() == 0


def join() -> None:
    """Publishes this rank's environment once the run has begun, and touches nothing before."""
    if jax.distributed.is_initialized():
        _publish()
    elif not hasattr(initialize := jax.distributed.initialize, "levattn_publishes"):

        @functools.wraps(initialize)
        def initialize_and_publish(*args: Any, **kwargs: Any) -> None:
            initialize(*args, **kwargs)
            _publish()

        initialize_and_publish.levattn_publishes = True  # type: ignore[attr-defined]
        jax.distributed.initialize = initialize_and_publish


def decide(choose: Callable[..., Decision], machines: Mapping[int, Environment]) -> Decision:
    """The best backend that every rank's machine can run. Pure.

    `choose` is `select` with all but the environment bound. The lowest rank's order of
    preference holds, and an objection that only some ranks have names them.
    """
    ranks = _by_value(_on_one_family(machines))

    # An objection to everything makes the selector list all its candidates.
    listing = choose(next(iter(ranks)), objections=[Objection("", "")])
    candidates = [backend for backend, _ in listing.passed_over] + [listing.backend]
    passed_over: list[tuple[AttentionBackend, Objection]] = []
    for backend in filter(None, dict.fromkeys(candidates)):
        objectors: dict[Objection, list[int]] = {}
        for machine, its_ranks in ranks.items():
            for _, objection in choose(machine, request=Request((backend,))).passed_over:
                objectors.setdefault(objection, []).extend(its_ranks)
        if not objectors:
            return dataclasses.replace(listing, backend=backend, passed_over=tuple(passed_over))
        for objection, who in objectors.items():
            if len(who) < len(machines):
                objection = Objection(f"on {_name(who)}: {objection.reason}", objection.fix)
            passed_over.append((backend, objection))
    return dataclasses.replace(listing, backend=None, passed_over=tuple(passed_over))


def with_common_kernels(own: Environment, decision: Decision) -> Environment:
    """This rank's machine, held to the family of kernels that `decide` chose."""
    agreed = families.of(decision.environment)
    return dataclasses.replace(own, gpu_kernel=agreed.name) if agreed.on_gpu else own


def _on_one_family(machines: Mapping[int, Environment]) -> Mapping[int, Environment]:
    """GPUs whose kernels differ would compile different programs. All run the most general."""
    on_gpus = {rank: machine for rank, machine in machines.items() if machine.platform == "cuda"}
    if len({families.of(machine) for machine in on_gpus.values()}) <= 1:
        return machines
    common = families.GPU[-1].name
    return {**machines} | {
        rank: dataclasses.replace(machine, gpu_kernel=common) for rank, machine in on_gpus.items()
    }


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
    _publish()
    deadline = time.monotonic() + WAIT_SECONDS
    while True:
        entries = _read(_FOLDER)
        if len(entries) == jax.process_count() or time.monotonic() > deadline:
            break
        time.sleep(0.2)
    check_requests(_read(_REQUESTS))
    found = {rank: Environment.from_json(text) for rank, text in entries.items()}
    if silent := [rank for rank in range(jax.process_count()) if rank not in found]:
        log.logger.warning(
            "levattn: heard nothing from %s in %.0f s, so the choice of backend may not suit "
            "all ranks. Fix: set attention_backend, or call levattn.enable, on every rank",
            _name(silent),
            WAIT_SECONDS,
        )
    return found


@functools.cache
def _publish() -> None:
    if not needed():
        return
    # A rank that was restarted finds its earlier reports.
    for folder, text in ((_REQUESTS, str(settings.current())), (_FOLDER, _probed().to_json())):
        _store().key_value_set(f"{folder}{jax.process_index()}", text, allow_overwrite=True)


def _read(folder: str) -> dict[int, str]:
    return {int(key.rpartition("/")[2]): text for key, text in _store().key_value_dir_get(folder)}


def _probed() -> Environment:
    """This machine with its probes done: other ranks cannot ask for one later."""
    machine = own_machine()
    usable = [name for name in BACKENDS if select(LLAMA_LAYER, machine, Request((name,))).backend]
    failed = tuple((name, error) for name in usable if (error := probe.failure(name, machine)))
    return dataclasses.replace(machine, failed_probes=failed)


def _store() -> Any:
    from jax._src.distributed import global_state  # JAX has no public name for its client

    return global_state.client


def _name(ranks: Sequence[int]) -> str:
    listed = ", ".join(map(str, sorted(ranks)[:_RANKS_NAMED]))
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}{more}"

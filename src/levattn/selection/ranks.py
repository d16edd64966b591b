"""What the processes of a run tell each other, through the key-value store of JAX's coordinator.

A run that does not use levattn loads this too, so it imports none of the rest.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from levattn import jax_private, settings

_RANKS_NAMED = 8
_FIRST_NOTICE, _LATER_NOTICES = 5.0, 60.0
"""Seconds of waiting."""


def are_several() -> bool:
    """It starts no backend."""
    return jax.distributed.is_initialized() and jax_private.distributed.num_processes > 1


def of_call(operands: Any) -> list[int]:
    """The ranks whose devices a call runs on."""
    leaves = jax.tree.leaves(operands)
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
    mesh = next((each for each in meshes if not each.empty), None)
    devices = {
        d for x in leaves if not isinstance(x, jax.core.Tracer) for d in x.sharding.device_set
    }
    if mesh is not None and not jax_private.concrete_mesh().empty:
        devices |= set(jax_private.concrete_mesh().devices.flat)
    elif mesh is not None and any(isinstance(x, jax.core.Tracer) for x in leaves):
        devices |= _devices_behind(mesh)
    return sorted({jax.process_index(), *(device.process_index for device in devices)})


def _devices_behind(mesh: Any) -> set[jax.Device]:
    """A tracer's mesh has only names and sizes, but the array that it stands for is alive."""
    shardings = {x.sharding for x in jax.live_arrays() if isinstance(x.sharding, jax.NamedSharding)}
    found = {d for each in shardings if each.mesh.shape == mesh.shape for d in each.device_set}
    return found or set(jax.devices() if mesh.size > jax.local_device_count() else ())


def write(folder: str, text: str, rank: int | None = None) -> None:
    key = f"levattn/{folder}/{jax.process_index() if rank is None else rank}"
    jax_private.distributed.client.key_value_set(key, text, allow_overwrite=True)


def read(folder: str) -> dict[int, str]:
    entries = jax_private.distributed.client.key_value_dir_get(f"levattn/{folder}/")
    return {int(key.rpartition("/")[2]): text for key, text in entries}


def first_of_all(folder: str, compute: Callable[[], str]) -> str:
    """What the first rank to get here has computed. It waits for nobody."""
    if not read(folder):
        text = compute()
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # another was faster
            jax_private.distributed.client.key_value_set(f"levattn/{folder}/0", text)
    return read(folder)[0]


def wait(missing: Callable[[], Sequence[int]], what: str) -> None:
    """Until no rank is missing, however long that takes. If one dies, JAX ends the others."""
    start, notice = time.monotonic(), _FIRST_NOTICE
    while late := missing():
        if (waited := time.monotonic() - start) >= notice:
            notice = waited + _LATER_NOTICES
            logging.getLogger("levattn").warning(
                "levattn: rank %d has waited %.0f s for %s to %s",
                *(jax.process_index(), waited, name(late), what),
            )
        time.sleep(min(0.02 + waited / 10, 1.0))


def require_equal(wishes: Mapping[int, str]) -> None:
    if len(ranks := by_value(wishes)) > 1:
        listed = ", and ".join(f"{name(who)} for {wanted}" for wanted, who in ranks.items())
        raise ValueError(
            f"levattn: the ranks would compile different programs, as they ask for different "
            f"attention: {listed}. Fix: give all the same config, the same {settings.VARIABLE} "
            "and the same calls of levattn.enable"
        )


def by_value[Value](values: Mapping[int, Value]) -> dict[Value, list[int]]:
    """The ranks that have each value, from the lowest rank's on."""
    ranks: dict[Value, list[int]] = {}
    for rank in sorted(values):
        ranks.setdefault(values[rank], []).append(rank)
    return ranks


def name(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    listed = ", ".join(map(str, ranks[:_RANKS_NAMED]))
    more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}{more}"

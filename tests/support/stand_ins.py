"""Other passes in the place of a GPU's kernels, so that a CPU can probe and time them."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import levattn
from levattn import decision_log, operations
from levattn.backends.reference import passes as reference
from levattn.backends.runner import Runner
from levattn.machines import described, detection
from levattn.selection import probe, timing


@pytest.fixture
def pretend(monkeypatch):
    """Call it with a card's name, and the passes to replace by backend. The rest are sound."""
    monkeypatch.delenv(probe.OFF_SWITCH)

    def install(card, flash=None, cudnn=None, **changes):
        machine = dataclasses.replace(described.MACHINES[card], **changes)
        monkeypatch.setattr(detection, "current", lambda: machine)
        for each in operations.DENSE.implementations:
            if each.backend == "reference":
                continue
            own = {"flash": flash, "cudnn": cudnn}[each.backend] or {}
            for name in ("forward", "backward"):
                monkeypatch.setitem(vars(each), name, own.get(name, getattr(reference, name)))
        forget()

    yield install
    forget()


def forget():
    """As in a new process."""
    Runner.attend.clear_cache()
    probe._fault.cache_clear()
    timing._times.cache_clear()
    decision_log.reset()


def decide(shape=(1, 16, 1, 8), dtype=jnp.bfloat16, **options):
    """In the middle of a trace that has a mesh."""
    step = jax.jit(jax.grad(lambda q: levattn.attention(q, q, q, **options).sum()))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
        step.trace(jax.ShapeDtypeStruct(shape, dtype))
    return decision_log.decisions()[-1]


def wrong_gradient(*arguments):
    found = reference.backward(*arguments)
    return found | {"k": 0.9 * found["k"]}

"""Precise gradients, the default, on inputs where a few keys have nearly all the weight."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
import peaked
from levattn import request
from levattn.backends import checkpoint_names
from levattn.machines import described, detection
from levattn.problem import oracle
from support.cases import problem_of, quick_jit
from support.choices import STOCK, select
from support.meshes import make_mesh

HARD, HARDEST = "The first key's logit is 10 above the rest", "The same, 16 above"


@functools.cache
def step(attend, jit=quick_jit):
    return jit(lambda floats, d_out: jax.vjp(attend, floats)[1](d_out)[0])


@functools.cache
def exact(name):
    # With fewer keys, the hardest leaves the others so little weight that float32 is the limit.
    floats, d_out = peaked.draw(name, 2048 if name == HARDEST else 256, jnp.bfloat16)
    wide = {n: x.astype(np.float32) for n, x in floats.items()}
    return floats, d_out, oracle.evaluate(d_out, **wide, causal=True)


def errors(attend, name):
    floats, d_out, expected = exact(name)
    jit = jax.jit if name == HARDEST else quick_jit  # unoptimised, its long row takes seconds
    found, size = step(attend, jit)(floats, d_out), np.linalg.norm
    return np.array([size(np.float32(found[n]) - expected[n]) / size(expected[n]) for n in "qkv"])


def unfused(x):
    return jax.nn.dot_product_attention(x["q"], x["k"], x["v"], is_causal=True)


@functools.cache
def allowed(name):
    return np.maximum(2 * errors(unfused, name), 0.004)


def assert_precise(attend, name):
    # At 16 above, the other keys share 1e-4 of the weight, and float32's own rounding shows in dk.
    floor = [0, 0.01 if name == HARDEST else 0, 0]
    np.testing.assert_array_less(errors(attend, name), np.maximum(allowed(name), floor))


@functools.cache
def ours(backend, precise=None, machine=None):
    """`machine` only keeps the traces for different ones apart."""
    return lambda x: levattn.attention(**x, causal=True, backend=backend, precise_gradients=precise)


@pytest.mark.parametrize("name", peaked.CHANGES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.sampled
def test_within_twice_the_error_of_unfused_attention(backend, name):
    assert_precise(ours(backend), name)


@pytest.mark.parametrize("name", peaked.CHANGES)
@pytest.mark.sampled
def test_with_the_references_16_bit_products(monkeypatch, name):
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES["h100"])
    assert_precise(ours("reference", machine="h100"), name)


def test_the_inputs_are_too_hard_without_it():
    assert errors(ours("flash", precise=False), HARD)[0] > 2 * allowed(HARD)[0]


def test_under_the_saved_result_policy_on_a_mesh(devices):
    names = checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    attend = jax.checkpoint(ours("flash"), policy=policy)
    with jax.set_mesh(make_mesh(devices, context=2, model=2)):
        found = errors(attend, HARD)
        program = str(step(attend).trace(*exact(HARD)[:2]).jaxpr)
    np.testing.assert_array_less(found, allowed(HARD))
    assert len(re.findall(r"levattn_\w+_forward\b", program)) == 1


def test_a_second_derivative():
    floats = exact("Standard normal")[0]

    def bend(attend):
        gradient = jax.grad(lambda x: jnp.square(attend(x).astype(jnp.float32)).sum())
        return np.float32(quick_jit(lambda x: jax.jvp(gradient, (x,), (x,))[1]["q"])(floats))

    found, expected = bend(ours("auto")), bend(unfused)
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


def test_a_backend_that_lacks_them_declines():
    problem = problem_of(exact(HARD)[0] | {"precise_gradients": True})
    asked = request.parse("cudnn,levanter,reference")
    decision = select(problem, described.MACHINES["h100"], asked, stock=STOCK)
    assert decision.backend == "reference"
    assert str(decision).count("has no precise gradients") == 2


def test_unset_a_backend_that_lacks_them_is_taken_and_the_log_says_so():
    decision = select(problem_of(exact(HARD)[0]), described.MACHINES["h100"], "cudnn")
    assert decision.backend == "cudnn" and "no precise gradients" in str(decision)
    rough = problem_of(exact(HARD)[0] | {"precise_gradients": False})
    assert "no precise" not in str(select(rough, described.MACHINES["h100"], "cudnn"))

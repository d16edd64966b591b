"""What a CPU can check of the cuDNN backend: the conformance suite on a double, and lowering."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

import levattn
from levattn import decision_log
from levattn.backends import cudnn
from levattn.backends.cudnn import folding, packed
from levattn.machines import described, detection
from levattn.machines.native import Build
from levattn.problem import LLAMA_LAYER
from levattn.trials import dense, running
from support import cudnn_double
from support.cases import assert_matches, both_passes, case, checker_of, drawn, split
from test_conformance import *  # noqa: F403


@pytest.fixture
def backend(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("here test_conformance.py runs the real cuDNN")
    cudnn_double.install()
    monkeypatch.setattr(packed, "launch", cudnn_double.launch_packed)
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES["h100"])
    return "cudnn"


def test_the_probe_of_an_unmasked_call_tries_the_graphs_with_a_mask_and_without(backend):
    cudnn_double.had_a_mask.clear()
    for problem in dense.small(dataclasses.replace(LLAMA_LAYER, causal=False, packed=False)):
        assert running.fault(dense.Trial(problem, 50), cudnn.DENSE, detection.current()) is None
    assert cudnn_double.had_a_mask == {False, True}


@pytest.mark.parametrize("name", ["packed-one-token-each", "sinks-window-packed", "lse-size-128"])
def test_packed_rows_are_right_without_the_compiled_module(backend, monkeypatch, name):
    machine = dataclasses.replace(detection.current(), build=Build(cuda=False))
    monkeypatch.setattr(detection, "current", lambda: machine)
    checker_of(name)(both_passes(backend, drawn(name)[0])(*drawn(name)))
    assert decision_log.decisions()[0].implementation is cudnn.DENSE


@pytest.mark.parametrize(
    ("ids", "window", "is_masked"),
    [
        (np.arange(200) // 50, None, False),
        (np.arange(200) % 3, None, False),
        (np.arange(200) // 2, None, True),
        (np.arange(200) % 3, 50, True),
    ],
    ids=["documents", "strays", "crowded", "strays-under-a-window"],
)
def test_ids_that_would_cost_more_go_in_as_a_dense_mask(backend, ids, window, is_masked):
    call, d_out = case(segment_ids=ids.astype("i4"), window=window).draw()
    cudnn_double.had_a_mask.clear()
    assert_matches(jax.block_until_ready(both_passes(backend, call)(call, d_out)), call, d_out)
    assert cudnn_double.had_a_mask == ({True} if is_masked else set())


@pytest.mark.parametrize(("count", "calls"), [(2, [(16, 4096)]), (16, [(8, 4096)])])
def test_vmap_enlarges_the_batch_only_within_cudnns_limits(count, calls):
    seen = []

    def kernel(q, k):
        seen.append(q.shape[:2])
        return [q]

    q = jax.ShapeDtypeStruct((count, 8, 4096, 32, 128), "bfloat16")
    assert jax.eval_shape(jax.vmap(folding.into_batch(kernel)), q, q)[0].shape == q.shape
    assert [max(seen)] == calls


@pytest.mark.parametrize(
    ("name", "target", "mask_type", "window"),
    [
        ("unmasked", "fmhaSoftmax", "NO_MASK", 0),
        ("length-1025", "fmhaSoftmax", "CAUSAL", 0),
        ("window", "fmhaSoftmax", "CAUSAL", 200),
        ("ranges-packed", "fmhaScaleBiasSoftmax", "CAUSAL", 0),
        ("offset-traced", "fmhaScaleBiasSoftmax", "NO_MASK", 0),
    ],
)
def test_lowers_for_cuda_with_a_dense_mask_only_if_needed(backend, name, target, mask_type, window):
    floats, arrays, static = split(drawn(name)[0])

    def loss(floats, arrays):
        return levattn.attention(**floats, **arrays, **static, backend=backend).sum()

    traced = jax.jit(jax.grad(loss)).trace(floats, arrays)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"__cudnn\$(\w+)", text) == [target, f"{target}Backward"]
    for config in re.findall(r'backend_config = "(\{.*?)"', text) or pytest.fail(text):
        settings = json.loads(config.replace("\\22", '"'))["cudnn_fmha_backend_config"]
        assert (settings["mask_type"], settings["sliding_window_length"]) == (mask_type, window)
        assert settings["fmha_scale"] == floats["q"].shape[3] ** -0.5

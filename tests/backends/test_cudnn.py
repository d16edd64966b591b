"""What a CPU can check of the cuDNN backend: the conformance suite on a double, and lowering."""

import json
import re

import jax
import pytest

import levattn
from levattn import operations
from levattn.backends import cudnn
from levattn.backends.runner import Runner
from levattn.machines import described, detection
from levattn.selection import probe
from support import cudnn_double
from support.cases import drawn, split
from test_conformance import *  # noqa: F403


@pytest.fixture
def backend(monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("here test_conformance.py runs the real cuDNN")
    cudnn_double.install()
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES["h100"])
    monkeypatch.setenv(probe.OFF_SWITCH, "1")
    return "cudnn"


def test_the_probe_accepts_the_graph_with_a_mask_and_the_one_without(backend):
    cudnn_double.had_a_mask.clear()
    runner = Runner(cudnn.DENSE, detection.current())
    assert probe._error.__wrapped__(operations.DENSE, runner) is None
    assert cudnn_double.had_a_mask == {False, True}


@pytest.mark.parametrize(
    ("name", "target", "mask_type", "window"),
    [
        ("unmasked", "fmhaSoftmax", "NO_MASK", 0),
        ("length-1025", "fmhaSoftmax", "CAUSAL", 0),
        ("window", "fmhaSoftmax", "CAUSAL", 200),
        ("packed", "fmhaScaleBiasSoftmax", "CAUSAL", 0),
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

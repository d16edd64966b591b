"""The only reason to skip a backend: hardware that it does not support."""

import dataclasses

import pytest

from levattn import request
from levattn.machines import described, detection
from levattn.problem import LLAMA_LAYER
from support.choices import select


def skip_unless_hardware_runs(backend):
    """It asks about a sound install on this kind of machine, so a broken one still fails."""
    here = detection.current()
    if here.compute_capability is None:
        sound = dataclasses.replace(described.MACHINES["cpu"], platform=here.platform)
    else:
        sound = described.gpu(here.device_kind, here.compute_capability)
    for _, objection in select(LLAMA_LAYER, sound, request.parse(backend)).passed_over:
        assert objection.reason.startswith(("needs an NVIDIA GPU", "needs sm_80")), objection
        pytest.skip(f"{backend} {objection.reason}")

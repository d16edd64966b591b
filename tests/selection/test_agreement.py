"""Ranks with different machines take one backend: by description, and in two real processes."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

import levattn
from levattn import operations, request, settings
from levattn.machines import detection
from levattn.machines.described import MACHINES
from levattn.machines.environment import Environment
from levattn.machines.native import LoadFailure
from levattn.objection import Objection
from levattn.problem import LLAMA_LAYER
from levattn.selection import agreement, probe
from levattn.selection.choice import Question
from support.choices import STOCK, select
from support.processes import free_port

H100 = MACHINES["h100"]
NO_MODULE = replace(H100, build=LoadFailure(absent=True, error="ModuleNotFoundError"))
BROKEN_CUDNN = replace(H100, failed_probes=(("Problem", "cudnn", "no NVRTC"),))


def agreed(machines, wanted="auto", problem=LLAMA_LAYER):
    question = Question(problem, request.parse(wanted), STOCK)
    return agreement.decide(question, dict(enumerate(machines)))


@pytest.mark.parametrize("name", MACHINES)
@pytest.mark.parametrize("wanted", ["auto", "flash", "cudnn,levanter"])
def test_equal_ranks_decide_as_one_does(name, wanted):
    assert agreed([MACHINES[name]] * 3, wanted) == select(
        LLAMA_LAYER, MACHINES[name], wanted, stock=STOCK
    )


def test_the_rank_that_holds_the_others_back_is_named():
    decision = agreed([H100, H100, NO_MODULE, H100])
    assert decision.backend == "cudnn"
    assert "flash: on rank 2: the compiled module" in str(decision)


def test_the_choice_suits_all_ranks_even_if_it_is_the_best_of_none():
    decision = agreed([NO_MODULE, BROKEN_CUDNN, *[NO_MODULE] * 10])
    assert decision.backend == "reference"
    assert "flash: on ranks 0, 2, 3, 4, 5, 6, 7, 8 and 3 more: " in str(decision)
    assert "cudnn: on rank 1: failed a small forward and backward probe" in str(decision)


def test_an_objection_that_all_share_names_no_rank():
    decision = agreed([H100, NO_MODULE], "flash", replace(LLAMA_LAYER, dtype="float64"))
    assert decision.backend is None
    assert "flash: needs float32, bfloat16 or float16" in str(decision)


@pytest.mark.parametrize(
    "machine",
    [*MACHINES.values(), NO_MODULE, BROKEN_CUDNN, replace(H100, idle_gpu=Objection("a", "b"))],
)
def test_a_report_arrives_as_it_was_sent(machine):
    arrived = Environment.from_json(machine.to_json())
    assert (arrived, hash(arrived)) == (machine, hash(machine))


@pytest.mark.parametrize(
    "odd", [replace(H100, build=replace(H100.build, architectures=("80",))), MACHINES["a100"]]
)
def test_all_ranks_take_one_family_of_kernels(odd):
    assert agreed([H100, odd]).implementation.name == "ampere"
    assert agreed([odd, H100]).implementation.name == "ampere"
    assert "flash: on rank 1: has no hopper kernel" in str(agreed([H100, odd]))
    assert agreed([H100, MACHINES["h200"]]).implementation.name == "hopper"


def test_paged_attention_is_probed_for_the_other_ranks(monkeypatch):
    here, problem = detection.current(), operations.PAGED.trials.PROBED[0]
    monkeypatch.setattr(
        probe, "_error", lambda operation, _: operation is operations.PAGED and "bad"
    )
    machines = [here, probe.with_all_done(here)]
    assert agreed(machines).backend == "flash"
    decision = agreed(machines, problem=problem)
    assert decision.backend == "reference"
    assert re.search(r"flash: on rank 1: .* probe \(bad\)", str(decision))


def test_ranks_that_ask_for_different_backends_are_named():
    agreement.check_requests({0: "auto", 1: "auto"})
    with pytest.raises(ValueError, match=r"ranks 0, 2 for auto, and rank 1 for flash\. Fix"):
        agreement.check_requests({0: "auto", 1: "flash", 2: "auto"})


@pytest.mark.parametrize(
    ("option", "value"),
    [("deterministic", True), ("precise_gradients", True), ("context_strategy", "gather")],
)
def test_ranks_that_differ_in_another_setting_are_named(option, value):
    levattn.enable("auto", **{option: value})
    reports = {0: str(settings.Settings()), 1: str(settings.current())}
    with pytest.raises(ValueError, match=rf"0 for auto, and rank 1 for auto \({option}={value}\)"):
        agreement.check_requests(reports)


@pytest.mark.parametrize(("visible", "ranks"), [("2,5,7", 3), ("GPU-1f", 1), ("", 0)])
def test_one_node_starts_a_rank_for_each_visible_gpu(visible, ranks):
    script = Path(__file__).parents[2] / "configs/launch/one_node.sh"
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": visible, "PYTHON": "echo"}
    done = subprocess.run([script, "run.yaml"], env=variables, capture_output=True, text=True)
    assert done.stdout.count(f"num_processes {ranks} ") == ranks
    assert (done.returncode, "no GPU is visible" in done.stderr) == (
        (0, False) if ranks else (2, True)
    )


def test_two_real_processes():
    """See `two_ranks.py` for what each of them does."""
    script, port = Path(__file__).with_name("two_ranks.py"), str(free_port())
    start = time.monotonic()
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), port],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert time.monotonic() - start < 60

    assert "alone: 16.0" in first and "alone:" not in second
    assert first.count("levattn: using reference") == 2 and "levattn: using" not in second
    assert "heard nothing" not in first + second
    for rank, output in zip(ranks, (first, second), strict=True):
        assert "together: 32.0" in output
        assert "flash cannot serve" in output
        assert "flash: on rank 1: the compiled module" in output
        assert rank.returncode == 1

"""Ranks with different machines take one backend: by description, and in two real processes."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import jax
import pytest

import levattn
from levattn import operations, request, settings
from levattn.machines import detection
from levattn.machines.described import MACHINES
from levattn.machines.environment import Environment
from levattn.machines.native import LoadFailure
from levattn.objection import Objection
from levattn.problem import LLAMA_LAYER
from levattn.selection import agreement, probe, ranks
from levattn.selection.choice import Question
from support.choices import STOCK, select
from support.processes import forked, free_port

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
    ranks.require_equal({0: "auto", 1: "auto"})
    with pytest.raises(ValueError, match=r"ranks 0, 2 for auto, and rank 1 for flash\. Fix"):
        ranks.require_equal({0: "auto", 1: "flash", 2: "auto"})


@pytest.mark.parametrize(
    ("option", "value"),
    [("deterministic", True), ("precise_gradients", True), ("context_strategy", "gather")],
)
def test_ranks_that_differ_in_another_setting_are_named(option, value):
    levattn.enable("auto", **{option: value})
    reports = {0: "auto", 1: str(settings.current())}
    with pytest.raises(ValueError, match=rf"0 for auto, and rank 1 for auto \({option}={value}\)"):
        ranks.require_equal(reports)


@pytest.mark.parametrize(("visible", "count"), [("2,5,7", 3), ("GPU-1f", 1), ("", 0)])
def test_one_node_starts_a_rank_for_each_visible_gpu(visible, count):
    script = Path(__file__).parents[2] / "configs/launch/one_node.sh"
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": visible, "PYTHON": "echo"}
    done = subprocess.run([script, "run.yaml"], env=variables, capture_output=True, text=True)
    assert done.stdout.count(f"num_processes {count} ") == count
    assert (done.returncode, "no GPU is visible" in done.stderr) == (
        (0, False) if count else (2, True)
    )


@pytest.fixture(scope="module")
def outputs():
    """See `two_ranks.py` for what each of them does."""
    script, port = Path(__file__).with_name("two_ranks.py"), str(free_port())

    def run(rank):
        done = subprocess.run(
            [sys.executable, script, rank, port],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run, "01"))


def step(name, output):
    return re.search(f"^{name}: (.*)", output, re.M)[1]


def test_a_late_rank_without_enable_gets_the_same_backend_and_the_right_gradient(outputs):
    first, second = outputs
    assert re.search(r"rank 0 has waited \d+ s for rank 1 to", first)
    assert re.findall(r"levattn: using (\w+)", first) == ["flash", "reference"]  # alone, and late
    assert "levattn: using" not in second
    for output in outputs:
        assert float(step("late", output)) == pytest.approx(float(step("alone", first)), rel=1e-5)


def test_all_ranks_refuse_a_backend_that_one_lacks(outputs):
    for output in outputs:
        assert "flash: on rank 1: the compiled module" in step("named", output)


def test_a_later_enable_that_differs_stops_both(outputs):
    for output in outputs:
        assert "0 for auto, and rank 1 for auto (deterministic=True)" in step(
            "later enable", output
        )


def start_trainer(rank, port, folder):
    from levanter.distributed import DistributedConfig
    from levanter.tracker import NoopConfig
    from levanter.trainer import TrainerConfig

    meeting = DistributedConfig(f"127.0.0.1:{port}", 2, rank)
    config = TrainerConfig(
        id="a", log_dir=folder, tracker=NoopConfig(), distributed=meeting, require_accelerator=False
    )
    with pytest.raises(ValueError) as stop:
        config.initialize()
    jax.distributed.shutdown()  # as at a program's exit
    return str(stop.value)


@pytest.mark.parametrize("odd", [0, 1])
def test_a_variable_on_one_rank_stops_both_trainers(tmp_path, odd):
    pytest.importorskip("levanter")
    port = free_port()

    def run(rank):
        variables = {"LEVATTN_BACKEND": "auto" if rank == odd else "", "JAX_PLATFORMS": "cpu"}
        variables["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
        return forked(start_trainer, rank, port, tmp_path, **variables)

    with ThreadPoolExecutor(2) as threads:
        for message in threads.map(run, (0, 1)):
            assert f"rank {odd} for auto" in message and f"rank {1 - odd} for no backend" in message

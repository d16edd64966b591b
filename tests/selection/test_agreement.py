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
from levattn.selection import agreement, probe, ranks, timing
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
    assert "cudnn: on rank 1: failed its probe" in str(decision)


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
    here, problem = detection.current(), operations.PAGED.trials.EVERY_FEATURE[0]
    monkeypatch.delenv(probe.OFF_SWITCH)
    monkeypatch.setattr(probe, "_fault", lambda small, *_: type(small) is type(problem) and "bad")
    machines = [here, probe.with_all_done(here)]
    assert agreed(machines).backend == "flash"
    decision = agreed(machines, problem=problem)
    assert decision.backend == "reference"
    assert re.search(r"flash: on rank 1: .* probe, .* \(bad\)", str(decision))


@pytest.fixture
def on_rank(monkeypatch):
    """Decides as one of two ranks on A100s, which finds out what it is told to."""
    store, a100 = {}, MACHINES["a100"]
    monkeypatch.delenv(probe.OFF_SWITCH)
    monkeypatch.setattr(
        ranks,
        "first_of_all",
        lambda key, compute: store.get(key) or store.setdefault(key, compute()),
    )

    def decide(rank, faulty=None, **times):
        monkeypatch.setattr(jax, "process_index", lambda: rank)
        monkeypatch.setattr(timing, "times_for", lambda *_: tuple(times.items()))
        monkeypatch.setattr(probe, "_fault", lambda _, each, __: each.name == faulty and "bad")
        return agreement.select_sound(Question(LLAMA_LAYER), a100, {0: a100, 1: a100})

    return decide


def test_the_first_ranks_timing_holds_for_all(on_rank):
    first = on_rank(1, ampere=2.0, cudnn=1.0)
    assert first.backend == "cudnn" and on_rank(0, ampere=1.0, cudnn=2.0) == first


def test_a_variant_that_fails_on_the_first_rank_is_passed_over_by_all(on_rank):
    first = on_rank(1, faulty="ampere")
    assert first.backend == "cudnn" and on_rank(0) == first
    assert "flash: on rank 1: its ampere kernel failed its probe" in str(first)


def test_a_rank_on_which_the_common_choice_fails_stops(on_rank):
    assert on_rank(0).backend == "flash"
    with pytest.raises(levattn.BackendUnavailableError, match=r"failed its probe on rank 1 \(bad"):
        on_rank(1, faulty="ampere")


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


def test_ranks_that_race_get_one_answer(outputs):
    assert step("race", outputs[0]) == step("race", outputs[1])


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
@pytest.mark.sampled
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

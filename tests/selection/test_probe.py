"""The probe finds a kernel that fails, on the variant that the call will use."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import pytest

import levattn
from levattn import operations
from levattn.backends.reference import passes as reference
from levattn.machines.native import Build
from levattn.problem import LLAMA_LAYER, record
from levattn.selection import probe
from levattn.trials import dense
from support.stand_ins import decide, wrong_gradient


def test_calls_of_one_variant_share_a_probe_with_a_ragged_end(pretend):
    seen = []

    def backward(problem, *rest):
        seen.append(problem)
        return reference.backward(problem, *rest)

    pretend("h100", {"backward": backward})
    first, second = decide((1, 70, 1, 8), window=5), decide((3, 90, 2, 8), window=9, scale=0.1)
    assert first.backend == second.backend == "flash"
    probed, *real = seen
    assert [p.q_len for p in real] == [70, 90]
    assert probed.q_len % 64 and probed.window and (probed.head_size, probed.group) == (8, 1)


@pytest.mark.parametrize("problem", dense.EVERY_FEATURE, ids=str)
def test_a_small_problem_keeps_all_that_chooses_a_variant(problem):
    large = dataclasses.replace(problem, batch=64, heads=problem.group * 8, kv_heads=8)
    for each in (*dense.small(large), dense.bounded(large)):
        assert record.features(each).keys() == record.features(large).keys()
        for name in ("dtype", "head_size", "value_size", "group"):
            assert getattr(each, name) == getattr(large, name)


@pytest.mark.parametrize(("batch", "length", "as_large"), [(8, 4096, True), (1, 200, False)])
def test_the_stand_in_for_a_large_call_asks_for_its_kernels(batch, length, as_large):
    real = dataclasses.replace(dense.LLAMA_LAYER, batch=batch, q_len=length, kv_len=length)
    assert [each.as_large for each in dense.small(real)] == [as_large]


def test_check_covers_every_feature_that_a_call_can_ask_for():
    covered = {name for p in dense.EVERY_FEATURE for name in record.features(p)}
    internal = {"partial_keys", "forward_only", "seldom_runs", "beside_traffic"}
    defaults = {"precise_gradients", "precision"}
    assert covered == set(record.FEATURES) - internal - defaults


@pytest.mark.parametrize(
    ("is_hit", "call"),
    [
        (lambda p: p.head_size == 24, {"shape": (1, 16, 1, 24)}),
        (lambda p: p.dtype == "float16", {"dtype": jnp.float16}),
        (lambda p: p.soft_cap, {"soft_cap": 50.0}),
    ],
    ids=["size", "dtype", "feature"],
)
def test_a_fault_in_one_variant_costs_only_that_variant(pretend, is_hit, call):
    def backward(problem, *rest):
        return (wrong_gradient if is_hit(problem) else reference.backward)(problem, *rest)

    pretend("a100", {"backward": backward}, cudnn_version=None)
    decision = decide(causal=True, **call)
    assert decision.backend == "reference" and "the gradient of k is off by" in str(decision)
    assert decide(causal=True).backend == "flash"


def unregistered(problem, machine, operands):
    q = jax.ffi.ffi_call("levattn_missing", jax.typeof(operands.q))(operands.q)
    return reference.forward(problem, machine, operands._replace(q=q))


def no_backward(*_):
    raise RuntimeError("libnvrtc.so.13:\n  cannot open shared object file")


@pytest.mark.parametrize(
    ("passes", "words"),
    [
        ({"forward": unregistered}, "its custom call is not registered for cuda .*levattn_missing"),
        ({"backward": no_backward}, "RuntimeError: libnvrtc.so.13: cannot open shared object file"),
    ],
)
def test_a_failed_probe_becomes_an_objection_that_quotes_it(pretend, passes, words):
    pretend("h100", passes, cudnn_version=None)
    with pytest.raises(levattn.BackendUnavailableError, match=f"flash: .*{words}.*Fix: ") as error:
        decide(backend="flash")
    decision = decide()
    assert decision.backend == "reference"
    assert str(error.value).splitlines()[1] in str(decision)


def test_the_probe_can_be_switched_off(pretend, monkeypatch):
    pretend("h100", {"backward": wrong_gradient})
    monkeypatch.setenv(probe.OFF_SWITCH, "1")
    assert decide().backend == "flash"


@pytest.mark.parametrize(
    ("changes", "call", "level"),
    [({"build": Build(cuda=False)}, {}, logging.WARNING), ({}, {"backend": "cudnn"}, logging.INFO)],
)
def test_losing_flash_to_the_build_is_a_warning(pretend, caplog, changes, call, level):
    pretend("h100", **changes)
    assert decide(**call).backend == "cudnn"
    assert [r.levelno for r in caplog.records if r.name == "levattn"] == [level]


def test_a_bounded_problem_keeps_the_length_as_long_as_it_can():
    assert dense.bounded(LLAMA_LAYER) == dataclasses.replace(LLAMA_LAYER, batch=2)
    long = dense.bounded(dataclasses.replace(LLAMA_LAYER, q_len=2**16, kv_len=2**16))
    assert (long.batch, long.q_len, long.heads, long.kv_heads) == (1, 2**16, 4, 1)


def test_paged_attention_is_probed_on_decoding_and_on_prompts():
    trials = operations.PAGED.trials
    steps = [trials.Trial(p, 100).arguments[0] for p in trials.small(trials.EVERY_FEATURE[0])]
    assert [int(step.cu_q_lens[1]) > 1 for step in steps] == [False, True]

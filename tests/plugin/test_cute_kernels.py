"""When a Marin model's call goes to one of Levanter's CuTe kernels. They are stand-ins here."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import levattn
from levattn import decision_log, serve
from levattn.machines.described import MACHINES

pytest.importorskip("levanter")

from levanter.grug import attention as grug
from levanter.grug.attention import _fa4_cute

NATIVE, PORTABLE = "gpu_fa4_cute_sm100", "gpu_fa4_cute"
CAUSAL = grug.AttentionMask.causal()
PACKED = CAUSAL.with_segment_ids(jnp.zeros((2, 128), jnp.int32))


def trace(mask=PACKED, implementation=PORTABLE, heads=4, size=128):
    q, k = (jax.ShapeDtypeStruct((2, 128, n, size), jnp.bfloat16) for n in (heads, 1))
    jax.eval_shape(lambda q, k: grug.attention(q, k, k, mask, implementation=implementation), q, k)


@pytest.mark.parametrize(
    ("card", "has_cute", "call", "kernel", "words"),
    [
        ("b200", True, {}, NATIVE, f"levanter runs its own {NATIVE}"),
        ("b200", True, {"implementation": NATIVE}, NATIVE, "We have not tested this card"),
        ("b200", True, {"implementation": None, "mask": CAUSAL}, NATIVE, "runs its own"),
        ("b200", True, {"implementation": None}, "cudnn-packed", "replaces Levanter's reference"),
        ("b200", True, {"heads": 2}, "cudnn-packed", "4, 6 or 8 heads for each key head, got 2"),
        ("b200", True, {"size": 64}, "cudnn-packed", "heads of 128, got bfloat16 heads of 64"),
        ("b200", True, {"mask": None}, "cudnn", "needs a causal AttentionMask"),
        ("b200", False, {}, "cudnn-packed", "Fix: install Levanter's `gpu` extra"),
        ("rtx5090", True, {}, "ampere", f"flash replaces Levanter's {PORTABLE}"),
        ("h100", True, {"implementation": NATIVE}, "hopper", f"flash replaces Levanter's {NATIVE}"),
    ],
)
def test_the_table(card, has_cute, call, kernel, words):
    levattn.enable("auto")
    with serve.dry_run(dataclasses.replace(MACHINES[card], has_cute=has_cute)) as decisions:
        trace(**call)
    assert decisions[0].implementation.name == kernel and words in str(decisions[0])


@pytest.mark.parametrize(("gain", "backend"), [(1.0, "levanter"), (0.9, "cudnn")])
def test_the_native_kernel_is_probed_and_then_gets_the_call(pretend, monkeypatch, gain, backend):
    lengths = []

    def kernel(q, k, v, mask):
        lengths.append(q.shape[1])
        wide = (x.astype("float32") for x in (q, k, v))
        return (gain * grug.reference_attention(*wide, mask, logits_dtype=None)).astype(q.dtype)

    monkeypatch.setattr(_fa4_cute, "gpu_fa4_cute_sm100_attention", kernel)
    pretend("b200", has_cute=True)
    levattn.enable("auto")
    trace()
    (decision,) = decision_log.decisions()
    assert decision.backend == backend
    assert lengths == ([300, 128] if backend == "levanter" else [300])
    assert ("the output is off by" in str(decision)) == (backend != "levanter")


def test_naming_levanter_leaves_the_models_own_choice():
    levattn.enable("levanter")
    with serve.dry_run(dataclasses.replace(MACHINES["b200"], has_cute=True)) as decisions:
        trace()
    assert decisions[0].implementation.name == PORTABLE and not decisions[0].implementation.loan


@pytest.mark.parametrize("name", [NATIVE, PORTABLE])
def test_a_config_that_names_one_is_fine_under_auto_alone(name):
    from levanter.models.snowball import SnowballConfig

    from levattn import request
    from levattn.plugin import keys

    model = SnowballConfig(attention_implementation=name)
    keys.check_model(model, request.AUTO)
    with pytest.raises(keys.ConfigError, match=name):
        keys.check_model(model, request.parse("flash"))

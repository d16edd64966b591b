"""Levanter's real engine on a tiny model, and the two functions that it reaches us through."""

import dataclasses
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log, settings
from levattn.machines import described, detection

hax = pytest.importorskip("haliax")

from levanter.inference.engine import InferenceEngine, InferenceEngineConfig, Request
from levanter.inference.jit_scheduler import SeqDecodingParams
from levanter.layers import attention as layers
from levanter.layers import kv_cache
from levanter.layers.attention import AttentionMask
from levanter.models.llama import LlamaConfig

from levattn import serve
from levattn.cli.bench import stock
from levattn.problem import paged
from levattn.trials.paged import tables
from support.cases import normal
from support.meshes import collectives, make_mesh

Vocab = hax.Axis("vocab", 64)
PROMPTS = [[5, 9, 2], list(range(3, 22)), [7] * 8]
NEW_TOKENS = 10
ENGINE = InferenceEngineConfig(
    max_seq_len=48,
    page_size=4,
    max_pages=64,
    max_seqs=8,
    max_seqs_in_prefill=8,
    max_prefill_size=40,
    max_rounds=4,
    max_stop_seqs=0,
    compute_dtype=jnp.float32,
)


def tiny_llama():
    config = LlamaConfig(
        max_seq_len=48,
        hidden_dim=32,
        intermediate_dim=32,
        num_layers=2,
        num_heads=4,
        num_kv_heads=2,
    )
    shapes = eqx.filter_eval_shape(config.build, Vocab, key=jax.random.key(0))
    random = np.random.default_rng(0)
    return jax.tree.map(lambda x: jnp.asarray(random.normal(0, 0.5, x.shape), x.dtype), shapes)


def request(index, clones):
    parameters = dataclasses.replace(
        SeqDecodingParams.default(),
        max_num_tokens=jnp.int32(len(PROMPTS[index]) + NEW_TOKENS),
        temperature=jnp.float32(1),
        key=jax.random.PRNGKey(index),
    )
    return Request(PROMPTS[index], index, parameters, clones)


@pytest.fixture(scope="module")
def sample():
    """Gives each sequence's tokens, and how far its log-probabilities are from training's."""
    model = tiny_llama()
    engine = InferenceEngine.from_model_with_config(model, None, ENGINE)

    def run(clones):
        levattn.enable("auto")
        result = engine.generate([request(*pair) for pair in enumerate(clones)])
        prompts = [p for p, count in zip(PROMPTS, clones, strict=True) for _ in range(count)]
        pairs = zip(prompts, result.tokens, strict=True)
        rows = np.int32([[*prompt, *new, *[0] * (19 - len(prompt))] for prompt, new in pairs])
        with settings.using(settings.Settings()):  # stock Levanter's dense attention
            tokens = hax.named(rows, ("batch", "position"))
            logits = eqx.filter_jit(model)(tokens, AttentionMask.causal())
        places = np.array([len(prompt) - 1 + np.arange(NEW_TOKENS) for prompt in prompts])
        scores = np.asarray(jax.nn.log_softmax(logits.array))
        expected = scores[np.arange(len(rows))[:, None], places, result.tokens]
        return result.tokens, np.abs(result.logprobs - expected).max(1)

    return run


GAP = 5e-2 if jax.default_backend() == "gpu" else 1e-4  # all its products are TF32


def test_the_engines_log_probabilities_are_those_of_training(sample):
    """Reinforcement learning relies on that."""
    tokens, gaps = sample([3, 1, 1])
    chosen = {(str(d.backend), d.problem.tokens) for d in decision_log.decisions()}
    assert chosen == {("flash", 40), ("flash", 8)}
    assert len({tuple(new) for new in tokens}) == 5, "clones go their own ways"
    assert gaps.max() < GAP


def test_the_engines_clones_still_lose_a_prompts_full_pages(sample):
    """Levanter's fault, with any attention. Once it is mended, take it out of generation.md."""
    _, gaps = sample([1, 3, 1])
    assert gaps[[0, 1, 4]].max() < GAP and gaps[[2, 3]].min() > 1


def test_the_harness_finds_the_axis_mapping_for_its_engine():
    from levattn.plugin import harness

    found = harness.generate_until(
        lambda own: own.compute_axis_resources, types.SimpleNamespace(axis_resources={"a": "b"})
    )
    assert found == {"a": "b"}


def named_call():
    arrays = tables([1, 6], [11, 9], 4, (3, 4))
    return (
        hax.named(normal(9, 2, 3, 8), ("position", "kv_head", "q_heads_per_group", "head_size")),
        hax.named(normal(6, 4, 4, 8, seed=2), ("page", "slot", "kv_head", "head_size")),
        hax.named(arrays["kv_lens"], "seq"),
        hax.named(arrays["page_indices"], ("seq", "page")),
        hax.named(arrays["cu_q_lens"], "seq"),
        jnp.asarray(arrays["num_seqs"]),
    )


def attend(*call):
    return layers.ragged_paged_attention(*call, sm_scale=0.4, soft_cap=2.0)


@pytest.mark.parametrize("backend", ["flash", "reference"])
def test_a_routed_call_equals_levanters_own(backend):
    q, *rest = named_call()
    plain = [q.array.reshape(9, 6, 8), *(getattr(x, "array", x) for x in rest)]
    expected = stock.attend_paged(*paged.normalise(*plain, scale=0.4, soft_cap=2.0))
    levattn.enable(backend)
    got = jax.jit(attend)(q, *rest)
    assert got.axes == q.axes
    np.testing.assert_allclose(
        got.array.reshape(9, 6, 8)[:7],
        expected[:7],
        atol=5e-3 if jax.default_backend() == "gpu" else 1e-5,
    )


def test_a_named_backend_that_cannot_page_raises_and_a_tpu_keeps_levanters():
    levattn.enable("cudnn")
    with pytest.raises(levattn.BackendUnavailableError, match="cudnn: has no paged attention"):
        jax.eval_shape(attend, *named_call())
    levattn.enable("auto")
    with serve.dry_run(described.MACHINES["tpu"]) as decisions:
        jax.eval_shape(attend, *named_call())
    assert decisions[0].backend == "levanter"


@pytest.mark.parametrize(
    ("mapping", "kv_heads"), [({"kv_head": "model"}, 1), ({"heads": "model"}, 2)]
)
def test_the_cache_stays_where_the_axis_mapping_has_it(devices, mapping, kv_heads):
    levattn.enable("auto")
    expected = attend(*named_call())
    with jax.set_mesh(make_mesh(devices, data=2, model=2)), hax.axis_mapping(mapping):
        placed = hax.shard(named_call())
        program = jax.jit(attend).lower(*placed).compile()
        np.testing.assert_allclose(program(*placed).array, expected.array, atol=1e-6)
    assert not collectives(program)
    assert decision_log.decisions()[-1].problem.kv_heads == kv_heads


def write_arguments(pages=6, dtype="bfloat16"):
    places = np.int32([3, 0, 3, 5, 2_000_000]), np.int32([1, 2, 2, 0, 2_000_000])
    cache = jnp.asarray(normal(pages, 4, 4, 8, dtype=dtype))
    return cache, *places, normal(5, 2, 8, seed=2), normal(5, 2, 8, seed=3), np.int32(3)


def test_the_cache_write_equals_levanters_own():
    expected = kv_cache.kv_update_unified_prefix(*write_arguments())
    levattn.enable("auto")
    np.testing.assert_array_equal(kv_cache.kv_update_unified_prefix(*write_arguments()), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_cache_write_copies_no_cache(dtype):
    levattn.enable("auto")
    arguments = write_arguments(2**14, dtype)
    write = jax.jit(lambda *x: kv_cache.kv_update_unified_prefix(*x), donate_argnums=0)
    assert (
        write.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        < arguments[0].nbytes / 8
    )


@pytest.mark.parametrize(
    ("backend", "machine", "ours"),
    [
        ("auto", "cpu", True),
        ("auto", "tpu", False),
        ("reference", "tpu", True),
        ("levanter", "cpu", False),
    ],
)
def test_the_cache_write_follows_the_request(monkeypatch, backend, machine, ours):
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES[machine])
    levattn.enable(backend)
    program = str(
        jax.make_jaxpr(lambda *x: kv_cache.kv_update_unified_prefix(*x))(*write_arguments())
    )
    assert ("while" not in program) == ours

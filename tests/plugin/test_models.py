"""Each of Levanter's model families, through each backend, against its float32 vanilla path."""

import dataclasses
import functools
import math
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import levattn
from levattn import decision_log, settings
from levattn.backends import checkpoint_names

hax = pytest.importorskip("haliax")

from levanter.layers import attention as layers
from levanter.layers.attention import AttentionBackend, AttentionMask
from levanter.layers.rotary import DefaultRotaryEmbeddingsConfig
from levanter.models.lm_model import LmConfig
from levanter.models.whisper import WhisperConfig, WhisperModel

from support.hardware import skip_unless_hardware_runs
from support.meshes import collectives, make_mesh

Batch, Pos, Vocab = hax.Axis("batch", 2), hax.Axis("position", 24), hax.Axis("vocab", 32)
Embed = hax.Axis("embed", 32)
SMALL = {
    "max_seq_len": Pos.size,
    "hidden_dim": Embed.size,
    "num_layers": 1,
    "num_heads": 4,
    "num_kv_heads": 2,
    "head_dim": 8,
    **dict.fromkeys(["intermediate_dim", "shared_expert_intermediate_dim"], 16),
    **dict.fromkeys(["n_routed_experts", "num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token"], 3),
    "attn_backend": AttentionBackend.VANILLA,
    "use_flash_attention": None,
}
TOKENS = np.random.default_rng(0).integers(Vocab.size, size=(Batch.size, Pos.size))
IDS = np.array([[0] * 9 + [1] * 15, [5] * 20 + [-1] * 4], np.int32)


def small(name, **fields):
    kind = LmConfig.get_choice_class(name)
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{key: value for key, value in SMALL.items() if key in names} | fields)


def packed(causal=True):
    return AttentionMask(is_causal=causal).with_segment_ids(hax.named(IDS, (Batch, Pos)))


def language_model(name, causal=True, **fields):
    def build(key):
        return small(name, **fields).build(Vocab, key=key)

    def apply(model, _):
        tokens = hax.named(jnp.asarray(TOKENS), (Batch, Pos))
        return model.activations(tokens, packed(causal), key=jax.random.key(1))

    return build, apply


def layer(build):
    def apply(model, dtype):
        x = hax.random.normal(jax.random.key(1), (Batch, Pos, Embed)).astype(dtype)
        return model(x, packed())

    return build, apply


def latent_attention(key):
    config = layers.MultiHeadLatentAttentionConfig(
        Embed,
        num_heads=2,
        kv_lora_rank=16,
        rope=DefaultRotaryEmbeddingsConfig(),
        attn_backend=AttentionBackend.VANILLA,
    )
    return layers.MultiHeadLatentAttention.init(config, key=key)


def attention_with_sinks(key):
    config = layers.AttentionConfig(
        Embed, 4, 2, sliding_window=6, attn_backend=AttentionBackend.VANILLA
    )
    model = layers.AttentionWithSink.init(config, key=key)
    return dataclasses.replace(model, sinks=hax.random.normal(key, model.sinks.axes))


def whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()},
        vocab_size=Vocab.size,
        num_mel_bins=8,
        d_model=Embed.size,
        max_source_positions=10,
        max_length=Pos.size,
    )

    def apply(model, dtype):
        mel = hax.random.normal(jax.random.key(1), (config.Mels, config.MelPos)).astype(dtype)
        return model(mel, hax.named(jnp.asarray(TOKENS[0]), Pos), AttentionMask.causal())

    return lambda key: WhisperModel.init(Vocab, config, key=key), apply


FAMILIES = {
    "llama": language_model("llama"),
    "mistral": language_model("mistral"),
    "qwen3": language_model("qwen3"),
    "gemma2": language_model("gemma2", attn_logit_softcapping=0.5),
    "olmo2": language_model("olmo2"),
    "olmo3": language_model("olmo3", sliding_window=5),
    "gpt2": language_model("gpt2", upcast_attn=True),
    "mixtral": language_model("mixtral"),
    "modernbert": language_model("modernbert", causal=False, num_layers=2, local_attention=8),
    "snowball": language_model("snowball", sliding_window=5, attention_implementation="reference"),
    "whisper": whisper(),
    "latent attention": layer(latent_attention),
    "sinks": layer(attention_with_sinks),
}


def on_one_device(family):
    kind = AxisType.Explicit if family == "snowball" else AxisType.Auto
    sizes = dict.fromkeys(["replica_dcn", "replica", "data", "context", "expert", "model"], 1)
    return jax.set_mesh(make_mesh(jax.devices(), kind, **sizes))


@functools.cache
def weights(family):
    """Random ones in the shapes of Levanter's own, without the seconds that its compile takes."""
    rng = np.random.default_rng(0)

    def fill(leaf):
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        return jnp.asarray(rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype))

    return jax.tree.map(fill, eqx.filter_eval_shape(FAMILIES[family][0], jax.random.key(0)))


def loss_and_gradients(family, dtype):
    """The loss, the output and every weight's gradient, flattened."""

    def loss(model):
        model = jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, model)
        out = FAMILIES[family][1](model, dtype)
        out = (out[0] if isinstance(out, tuple) else out).astype(jnp.float32)
        out = out.rearrange(sorted(out.axes, key=lambda axis: axis.name)).array
        return jnp.mean(jnp.square(out - jnp.cos(jnp.arange(out.shape[-1])))), out

    with on_one_device(family), jax.default_matmul_precision("highest"):
        step = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))
        (value, out), gradients = step(weights(family))
    flat = np.concatenate([np.ravel(x) for x in jax.tree.leaves(gradients)])
    return {"loss": np.asarray(value), "output": np.asarray(out), "gradients": flat}


@functools.cache
def stock(family, dtype):
    with settings.using(settings.Settings()):
        return loss_and_gradients(family, dtype)


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def through(backend, family, dtype):
    skip_unless_hardware_runs(backend)
    levattn.enable(backend)
    got = loss_and_gradients(family, dtype)
    assert {str(decision.backend) for decision in decision_log.decisions()} == {backend}
    return got


@pytest.mark.parametrize("backend", ["flash", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sampled(every=6)
def test_float32_gives_stocks_results(family, backend):
    if backend == "flash" and jax.default_backend() == "gpu":
        with pytest.raises(levattn.BackendUnavailableError, match="got precision highest"):
            through(backend, family, "float32")
        return
    got = through(backend, family, "float32")
    for name, expected in stock(family, "float32").items():
        assert error(got[name], expected) < 2e-5, name


@pytest.mark.parametrize("backend", ["flash", "cudnn"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.thorough
def test_a_fused_backend_errs_no_more_than_twice_stocks_bfloat16(family, backend):
    if backend == "cudnn" and family == "gemma2":
        with pytest.raises(levattn.BackendUnavailableError, match="has no soft cap"):
            through(backend, family, "bfloat16")
        return
    got = through(backend, family, "bfloat16")
    exact, plain = stock(family, "float32"), stock(family, "bfloat16")
    for name in exact:
        assert error(got[name], exact[name]) <= 2 * error(plain[name], exact[name]) + 2**-8, name


def llama_step(**fields):
    """The gradient of a Llama of two scanned layers, and its abstract weights."""
    build, apply = language_model("llama", num_layers=2, **fields)
    step = jax.grad(lambda model: apply(model, None).array.sum())
    return jax.jit(step), eqx.filter_eval_shape(build, jax.random.key(0))


def test_the_shipped_policy_saves_the_second_forward():
    names = [checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP]
    levattn.enable("reference")

    def forward_calls(**fields):
        step, model = llama_step(**fields)
        return len(re.findall(r"call @forward", step.lower(model).as_text()))

    saving = hax.ScanCheckpointPolicy(save_block_internals=names)
    assert (forward_calls(), forward_calls(gradient_checkpointing=saving)) == (2, 1)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_xla_puts_no_transpose_around_the_kernels_in_a_llamas_step():
    """Levanter's arrays are head-major and ours position-major, but only until XLA cancels that."""
    config = small(
        "llama", num_layers=2, max_seq_len=512, hidden_dim=1024, num_heads=8, head_dim=128
    )
    model = eqx.filter_eval_shape(config.build, Vocab, key=jax.random.key(0))
    model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), model)
    tokens = hax.zeros((Batch, config.max_Pos), jnp.int32)
    levattn.enable("flash")
    step = jax.grad(lambda model: model.activations(tokens, AttentionMask.causal()).array.sum())
    program = jax.jit(step).lower(model).compile().as_text()
    assert "_backward" in program
    moved = re.findall(r"= \w+\[([\d,]+)\]\S* (?:transpose|copy)\(", program)
    like_q = Batch.size * 512 * 8 * 128
    assert [
        shape
        for shape in moved
        if "512" in shape and math.prod(map(int, shape.split(","))) in (like_q, like_q // 4)
    ] == []


def test_a_llamas_step_gathers_nothing_on_a_data_and_model_mesh(devices):
    levattn.enable("reference")
    step, model = llama_step()
    mapping = {"batch": "data", "heads": "model", "kv_head": "model", "mlp": "model"}
    with jax.set_mesh(make_mesh(devices, data=2, model=2)), hax.axis_mapping(mapping):
        model = hax.shard(jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), model))
        assert set(collectives(step.lower(model).compile())) == {"all-reduce"}
    assert "q[1,24,2,8] kv_heads=1" in str(decision_log.decisions()[0])

"""Levanter's two attention functions, routed, against what they compute when left alone."""

import functools
import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log, serve, settings
from levattn.machines import described

hax = pytest.importorskip("haliax")

import levanter.tracker
from levanter.grug import attention as grug
from levanter.layers import attention as layers
from levanter.layers.attention import AttentionMask
from levanter.tracker.json_logger import JsonLoggerTracker

from levattn.plugin import haliax_call
from support.meshes import collectives, make_mesh

SIZES = {"batch": 2, "kv_head": 2, "q_heads_per_group": 2, "heads": 4, "head_size": 8}
SIZES |= {"position": 16, "key_position": 16, "outer": 3}
LLAMA = (
    "batch kv_head q_heads_per_group position head_size",
    "batch kv_head key_position head_size",
)
GPT2 = ("batch heads position head_size", "batch heads key_position head_size")
AXES = ("position", "key_position", "head_size")


def normal(names, seed=0, **sizes):
    axes = [hax.Axis(name, (SIZES | sizes)[name]) for name in names.split()]
    values = np.random.default_rng(seed).normal(size=[axis.size for axis in axes])
    return hax.named(jnp.asarray(values, jnp.float32), axes)


def qkv(names=LLAMA, **sizes):
    return normal(names[0], 1, **sizes), normal(names[1], 2, **sizes), normal(names[1], 3, **sizes)


def packed(names="batch position"):
    return AttentionMask.causal().with_segment_ids(
        hax.cumsum((normal(names) > 1).astype(jnp.int32), "position")
    )


def results(inputs, **options):
    """The output and the gradients of q, k, v, the bias and the sinks."""
    learned = {name: options.pop(name) for name in ("bias", "attn_sink") if name in options}

    def loss(inputs, learned):
        out = layers.dot_product_attention(*AXES, *inputs, **learned, **options)
        out = out.rearrange(sorted(out.axes, key=lambda axis: axis.name))
        return jnp.sum(out.array * jnp.cos(jnp.arange(out.size)).reshape(out.array.shape)), out

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(inputs, learned)


def assert_same(got, expected):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5, rtol=2e-5)


def backends():
    return [str(decision.backend) for decision in decision_log.decisions()]


CALLS = {
    "llama, packed, windowed, capped, scaled": lambda: (
        qkv(),
        {
            "mask": packed().with_sliding_window(5),
            "logits_soft_cap": 2.0,
            "scaling_factor": 0.7,
        },
    ),
    "sinks": lambda: (qkv(), {"mask": packed(), "attn_sink": normal("q_heads_per_group kv_head")}),
    "an offset for each example": lambda: (
        qkv(GPT2, key_position=20),
        {"mask": AttentionMask.causal(offset=hax.named(jnp.array([4, 1]), "batch"))},
    ),
    "a bias, and a mask on keys alone": lambda: (
        qkv(),
        {
            "mask": normal("key_position batch") > -1,
            "bias": normal("kv_head key_position position"),
        },
    ),
    "position-major, bidirectional, explicit": lambda: (
        qkv(("batch position heads head_size", "batch key_position heads head_size")),
        {
            "mask": AttentionMask.bidirectional_sliding_window(3)
            & AttentionMask.explicit(normal("position key_position") > -1.5)
        },
    ),
    "no batch and no heads": lambda: (
        qkv(("position head_size", "key_position head_size"), key_position=5),
        {},
    ),
    "two batch axes, one of them the queries' alone": lambda: (
        qkv(("outer " + GPT2[0], GPT2[1])),
        {"mask": packed("outer batch position")},
    ),
    "dropout at inference": lambda: (qkv(), {"dropout": 0.5, "inference": True}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_routed_call_equals_levanters_vanilla_path(name):
    inputs, options = CALLS[name]()
    expected = results(inputs, **options, use_flash=False)
    assert not backends()
    levattn.enable("reference")
    assert_same(results(inputs, **options, use_flash=False), expected)
    assert backends() == ["reference"]


@pytest.mark.parametrize("name", CALLS)
def test_the_result_has_its_axes_in_stocks_order(name):
    inputs, options = CALLS[name]()

    def axes():
        attend = lambda: layers.dot_product_attention(*AXES, *inputs, **options, use_flash=False)
        return jax.eval_shape(attend).axes

    expected = axes()
    levattn.enable("reference")
    assert axes() == expected == inputs[0].axes


def test_a_traced_scale_is_applied():
    levattn.enable("reference")
    attend = lambda scale: layers.dot_product_attention(*AXES, *qkv(), scaling_factor=scale)
    assert_same(jax.jit(attend)(0.7), attend(0.7))


def traced_problem(inputs, **options):
    levattn.enable("auto")
    with serve.dry_run(described.MACHINES["h100"]) as decisions:
        out = eqx.filter_eval_shape(layers.dot_product_attention, *AXES, *inputs, **options)
    assert out.dtype == inputs[0].dtype
    return decisions[0].problem


def test_dropout_and_determinism_reach_the_backend():
    options = {"dropout": 0.25, "inference": False, "prng": jax.random.PRNGKey(0)}
    assert traced_problem(qkv(), **options).dropout_rate == 0.25
    levattn.enable("reference", deterministic=True)
    layers.dot_product_attention(*AXES, *qkv(), precision="highest")
    problem = decision_log.decisions()[-1].problem
    assert (problem.deterministic, problem.precision) == (True, "highest")


@pytest.mark.parametrize(
    ("given", "attention_dtype", "served"),
    [
        (jnp.bfloat16, jnp.float32, "bfloat16"),  # upcast_attn
        (jnp.float32, jnp.bfloat16, "bfloat16"),  # latent attention's rotary embedding widens q
        (jnp.float32, None, "float32"),
    ],
)
def test_the_dtype_that_the_backend_gets(given, attention_dtype, served):
    inputs = [x.astype(given) for x in qkv()]
    assert traced_problem(inputs, attention_dtype=attention_dtype).dtype == served


def test_without_a_request_the_program_is_stock():
    levattn.enable("reference")
    settings.enable(None)
    routed = layers.dot_product_attention

    def program(attend):
        return jax.jit(lambda *x: attend(*AXES, *x, packed())).lower(*qkv()).as_text()

    assert program(routed) == program(routed.levattn_stock)
    assert not backends()


def test_levanter_by_name_is_stock_and_is_not_routed_again():
    expected = results(qkv(), mask=packed())
    levattn.enable("levanter")  # its JAX loop calls back for rows as short as these
    got = results(qkv(), mask=packed())
    assert backends() == ["levanter"]
    assert all(map(np.array_equal, jax.tree.leaves(got), jax.tree.leaves(expected)))


def test_enabling_again_reaches_a_jitted_function():
    attend = hax.named_jit(lambda *x: layers.dot_product_attention(*AXES, *x))
    levattn.enable("reference")
    attend(*qkv())
    levattn.enable("cudnn")
    with pytest.raises(levattn.BackendUnavailableError, match="got float32"):
        attend(*qkv())


def test_the_decision_goes_into_the_trackers_summary(caplog):
    levattn.enable(["cudnn", "reference"])
    with caplog.at_level(logging.INFO), levanter.tracker.current_tracker(JsonLoggerTracker()):
        eqx.filter_eval_shape(layers.dot_product_attention, *AXES, *qkv())
    (record,) = [line for line in caplog.messages if '"summary"' in line]
    assert '"attention/backend": "reference"' in record
    assert "cudnn: needs bfloat16 or float16, got float32" in record


class PrefixMask(AttentionMask):
    prefix: int | None = eqx.field(default=None, static=True)


class InvertedMask(AttentionMask):
    def materialize(self, *args, **kwargs):
        return ~super().materialize(*args, **kwargs)


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (PrefixMask(is_causal=True, prefix=3), "the mask field PrefixMask.prefix"),
        (InvertedMask(is_causal=True), "InvertedMask, which overrides materialize"),
    ],
)
def test_a_mask_that_says_more_than_we_read_is_declined(mask, reason, caplog):
    levattn.enable("reference")
    with pytest.raises(levattn.BackendUnavailableError, match=reason):
        layers.dot_product_attention(*AXES, *qkv(), mask)
    levattn.enable("auto")
    eqx.filter_eval_shape(layers.dot_product_attention, *AXES, *qkv(), mask)
    assert backends() == ["levanter"]
    assert reason in caplog.text


def test_a_new_mask_field_at_its_default_is_served():
    assert traced_problem(qkv(), mask=PrefixMask(is_causal=True)).causal


def test_a_new_argument_is_declined_only_when_it_is_used():
    def attention(QPos, KPos, Key, query, key, value, *, gain=1.0):
        return gain * layers.dot_product_attention(QPos, KPos, Key, query, key, value)

    routed = functools.partial(haliax_call.attend, attention)
    levattn.enable("reference")
    plain = routed(*AXES, *qkv(), gain=1.0)
    with pytest.raises(levattn.BackendUnavailableError, match=r"argument 'gain'.*upgrade levattn"):
        routed(*AXES, *qkv(), gain=2.0)
    levattn.enable("auto")
    assert_same(routed(*AXES, *qkv(), gain=2.0).rearrange(plain.axes), 2 * plain)


def test_a_renamed_argument_is_reported(caplog):
    def attention(QPos, KPos, Key, queries, key, value):
        return layers.dot_product_attention(QPos, KPos, Key, queries, key, value)

    routed = functools.partial(haliax_call.attend, attention)
    levattn.enable("reference")
    with pytest.raises(TypeError, match="has no parameter 'query'"):
        routed(*AXES, *qkv())
    levattn.enable("auto")
    assert eqx.filter_eval_shape(routed, *AXES, *qkv()).size == qkv()[0].size
    assert "using levanter" in caplog.text and "has no parameter 'query'" in caplog.text
    levattn.enable("auto", deterministic=True)
    with pytest.raises(TypeError, match="has no parameter 'query'"):
        routed(*AXES, *qkv())


@pytest.mark.parametrize(
    ("names", "sizes", "mapping", "local_heads", "traffic"),
    [
        (GPT2, {}, {"heads": "model"}, (2, 2), set()),
        (LLAMA, {}, {"heads": "model", "kv_head": "model"}, (2, 1), set()),
        (LLAMA, {"kv_head": 1}, {"q_heads_per_group": "model"}, (1, 1), {"all-reduce"}),
    ],
)
def test_the_axis_mapping_shards_the_call(devices, names, sizes, mapping, local_heads, traffic):
    inputs, mask = qkv(names, **sizes), packed()

    def gradients(inputs, mask):
        attend = lambda *x: layers.dot_product_attention(*AXES, *x, mask).rearrange(x[0].axes)
        out, pull_back = jax.vjp(attend, *inputs)
        return hax.auto_sharded((out, pull_back(out)))

    expected = jax.jit(gradients)(inputs, mask)
    levattn.enable("reference")
    mesh = make_mesh(devices, data=2, model=2)
    with jax.set_mesh(mesh), hax.axis_mapping({"batch": "data", **mapping}):
        placed = hax.shard((inputs, mask))
        compiled = jax.jit(gradients).lower(*placed).compile()
        assert_same(compiled(*placed), expected)
    (local,) = [decision.problem for decision in decision_log.decisions()]
    assert (local.batch, local.heads, local.kv_heads) == (1, *local_heads)
    assert set(collectives(compiled)) == traffic


@pytest.mark.parametrize("backend", ["flash", "reference"])
def test_a_batch_that_haliax_vmaps_over_stays_sharded(devices, backend):
    def attend(*inputs):
        one_example = lambda *x: layers.dot_product_attention(*AXES, *x, AttentionMask.causal())
        return hax.vmap(one_example, "batch")(*inputs).rearrange(inputs[0].axes)

    expected = attend(*qkv(GPT2))
    levattn.enable(backend)
    mapping = {"batch": "data", "heads": "model"}
    with jax.set_mesh(make_mesh(devices, data=2, model=2)), hax.axis_mapping(mapping):
        placed = hax.shard(qkv(GPT2))
        compiled = jax.jit(attend).lower(*placed).compile()
        assert_same(compiled(*placed), expected)
    assert not collectives(compiled)


GRUG_IDS = np.repeat([[0, 1, 1, 2], [0, 0, 1, -1]], 4, axis=1)
GRUG_MASKS = {
    "packed window": lambda: grug.AttentionMask.causal(sliding_window=3).with_segment_ids(GRUG_IDS),
    "a window that sees the future": lambda: grug.AttentionMask(sliding_window=3),
    "boolean": lambda: normal("position key_position").array > -1,
    "additive": lambda: normal("batch position key_position").array,
}


@pytest.mark.parametrize("name", GRUG_MASKS)
def test_the_grug_entry_obeys_the_key(name):
    names = ("batch position heads head_size", "batch key_position kv_head head_size")
    inputs, mask = [x.array for x in qkv(names)], GRUG_MASKS[name]()

    def gradients():
        def both(*inputs):
            out, pull_back = jax.vjp(lambda *x: grug.attention(*x, mask), *inputs)
            return out, pull_back(out)

        return jax.jit(both)(*inputs)

    expected = gradients()
    levattn.enable("reference")
    assert_same(gradients(), expected)
    assert backends() == ["reference"]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_scan_that_picks_each_layers_window_at_run_time(backend):
    """The form of Marin's flagship. Levanter has no other path for bounds, so the same model with
    static windows, unrolled, is the yardstick. Its mask's ids and window must be ignored."""
    length, windows = 300, (40, None, 40)
    ids = np.int32([[0] * 170 + [1] * 130, [0] * 20 + [1] * 240 + [-1] * 40])
    starts = np.maximum.accumulate((np.diff(ids, prepend=-9) != 0) * np.arange(length), axis=1)
    lower = np.stack([np.maximum(starts, np.arange(length) + 1 - (w or length)) for w in windows])
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(2, length, 4, 64)), random.normal(size=(3, 3, 64, 64)) / 8
    valid = (ids >= 0)[:, :, None, None]

    def block(x, weights, mask):
        q, k, v = (x @ w for w in weights)
        return x + grug.attention(q, k[:, :, :2], v[:, :, :2], mask) * valid

    def scanned(weights):
        def layer(x, own):
            misleading = grug.AttentionMask.causal(sliding_window=2).with_segment_ids(ids * 0)
            return block(x, own[0], misleading.with_fa4_bounds(own[1], ids >= 0)), None

        return jax.lax.scan(jax.checkpoint(layer), jnp.asarray(x, weights.dtype), (weights, lower))[
            0
        ]

    def unrolled(weights):
        y = jnp.asarray(x, weights.dtype)
        for own, window in zip(weights, windows, strict=True):
            y = block(
                y, own, grug.AttentionMask.causal(sliding_window=window).with_segment_ids(ids)
            )
        return y

    def gradient(model):
        return jax.jit(jax.grad(lambda w: jnp.square(model(w)).sum()))(weights.astype("f4"))

    expected = gradient(unrolled)
    levattn.enable(backend)
    tolerance = 2e-3 if jax.default_backend() == "gpu" else 1e-5  # TF32
    assert np.linalg.norm(gradient(scanned) - expected) < tolerance * np.linalg.norm(expected)
    assert backends() == ["flash" if backend == "auto" else backend]


class Listed(eqx.Module):
    segment_lengths: jax.Array
    num_segments: jax.Array


class OlderMask(grug.AttentionMask):
    """That of Levanter 0.2.76 to 0.2.119."""

    thd_segment_metadata: Listed | None = None


@pytest.mark.parametrize("ids", [(GRUG_IDS, GRUG_IDS), None])
def test_a_grug_mask_that_lists_its_documents_lengths(ids):
    x = normal("batch position heads head_size").array
    expected = grug.attention(x, x, x, grug.AttentionMask.causal().with_segment_ids(GRUG_IDS))
    listed = Listed(jnp.array([[4, 8, 4, 0], [8, 4, 4, 0]]), jnp.array([3, 3]))
    levattn.enable("flash")
    mask = OlderMask(is_causal=True, segment_ids=ids, thd_segment_metadata=listed)
    assert_same(grug.attention(x, x, x, mask), expected)


def test_microbatches_get_the_named_backend_and_only_their_call_is_logged():
    from levanter import grad_accum

    @eqx.filter_jit
    def one_example(q, k, v):
        return layers.dot_product_attention(*AXES, q, k, v).sum().scalar()

    def loss(weight, inputs):
        q, k, v = inputs
        whole = layers.dot_product_attention(*AXES, q * weight, k, v).sum().scalar()
        return whole + hax.vmap(one_example, "batch")(q * weight, k, v).sum(), {}

    def step(weight, inputs):
        gradient, mapping = eqx.filter_value_and_grad(loss, has_aux=True), {"batch": "data"}
        batch = hax.Axis("batch", 4)
        return grad_accum.microbatched(gradient, batch, 2, mapping, mapping)(weight, inputs)

    levattn.enable("flash")
    with jax.set_mesh(make_mesh(jax.devices(), data=1)):
        program = jax.jit(step).lower(jnp.float32(1), qkv(GPT2, batch=4)).as_text()
    assert len(re.findall(r"custom_call @levattn_[a-z]+_forward\(", program)) == 2
    assert [(d.backend, d.problem.batch) for d in decision_log.decisions()] == [
        ("flash", 2),
        ("flash", 1),
    ]

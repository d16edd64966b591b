"""`dot_product_attention` and `flax_attention`, against JAX's and Flax's own functions."""

import functools
import inspect
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log
from levattn.problem import oracle
from support.cases import coins, normal, quick_jit
from support.meshes import make_mesh

EYE = np.eye(24, 30, dtype=bool)


def draw(*batch, kv_heads=2):
    shapes = (24, 4, 8), (30, kv_heads, 8), (30, kv_heads, 8)
    return [normal(*batch, *shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_agree(ours, theirs, *arrays):
    """In every result, and in the gradient of every array."""

    @quick_jit
    def both(arrays):
        def passes(function):
            out, pull_back = jax.vjp(function, *arrays)
            return out, pull_back(jax.tree.map(jnp.cos, out))

        with jax.default_matmul_precision("highest"):
            return passes(ours), passes(theirs)

    close = functools.partial(np.testing.assert_allclose, atol=3e-5, rtol=1e-5, strict=True)
    jax.tree.map(close, *both(arrays))


def test_the_signature_is_jaxs():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (levattn.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


LENGTHS = {"query_seq_lengths": np.int32([24, 9]), "key_value_seq_lengths": np.int32([28, 11])}
CALLS = {
    "causal": {"is_causal": True, "scale": 0.2},
    "window": {"local_window_size": 3, "return_residual": True},
    "causal-window": {"local_window_size": (5, 2), "is_causal": True},
    "window-ahead": {"local_window_size": (-2, 4)},
    "lengths": LENGTHS,
    "lengths-window": LENGTHS | {"local_window_size": (4, 1)},
    "dense": {"mask": coins(2, 1, 24, 30) | EYE, "bias": normal(4, 24, 30)},
}


@pytest.mark.parametrize("name", CALLS)
def test_equals_jaxs_own(name):
    functions = levattn.dot_product_attention, jax.nn.dot_product_attention
    assert_agree(*(functools.partial(f, **CALLS[name]) for f in functions), *draw(2))
    assert decision_log.decisions()[0].problem.has_mask == (name == "dense")


def test_no_batch_axis_and_several():
    assert_agree(levattn.dot_product_attention, jax.nn.dot_product_attention, *draw())

    def attend(function, q, k, v, bias):
        return function(q, k, v, bias, key_value_seq_lengths=LENGTHS["key_value_seq_lengths"])

    ours = functools.partial(attend, levattn.dot_product_attention)
    theirs = jax.vmap(functools.partial(attend, jax.nn.dot_product_attention))
    assert_agree(ours, theirs, *draw(3, 2), normal(3, 1, 1, 24, 30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": np.ones((3, 1, 24, 30), bool)}, "mask must broadcast to the batch axes (2,)"),
        ({"local_window_size": (1, 2, 3)}, "an int or two ints, got (1, 2, 3)"),
        ({"query_seq_lengths": np.ones(2)}, "query_seq_lengths must hold ints"),
        ({"implementation": "triton"}, "Unknown attention backend 'triton'"),
    ],
)
def test_bad_input_names_the_value(options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        levattn.dot_product_attention(*draw(2), **options)


def test_a_linen_module_with_a_float_mask():
    linen = pytest.importorskip("flax.linen")
    x = normal(2, 3, 12, 16)
    mask, stock = linen.make_causal_mask(x[..., 0]), linen.MultiHeadDotProductAttention(2)
    weights = jax.tree.map(
        lambda w: normal(*w.shape) / 4, jax.eval_shape(stock.init, jax.random.key(0), x)
    )
    ours = stock.clone(attention_fn=levattn.flax_attention)
    assert_agree(*(functools.partial(m.apply, mask=mask) for m in (ours, stock)), weights, x)
    with pytest.raises(NotImplementedError, match=r"sow_weights needs .* Fix"):
        ours.apply(weights, x, sow_weights=True)
    with pytest.raises(NotImplementedError, match="qk_attn_weights_einsum needs"):
        ours.clone(qk_attn_weights_einsum_cls=lambda: jnp.einsum).apply(weights, x)


def test_an_nnx_module():
    nnx = pytest.importorskip("flax.nnx")

    def layer(**options):
        module = nnx.MultiHeadAttention(2, 16, decode=False, rngs=nnx.Rngs(0), **options)
        return functools.partial(module, is_causal=True)

    assert_agree(layer(attention_fn=levattn.flax_attention), layer(), normal(2, 12, 16))


@pytest.mark.parametrize("shared", [True, False])
def test_flaxs_dropout_is_shared_by_examples_and_heads_if_it_says_so(shared):
    """With v the identity, the output shows each weight."""
    q, k, _ = draw(2)
    v = np.broadcast_to(np.eye(30, dtype="f4")[:, None], (2, 30, 2, 30))
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "broadcast_dropout": shared}
    dense = {"bias": normal(4, 24, 30), "mask": np.ones((2, 1, 1, 30))}
    attend = functools.partial(levattn.flax_attention, **dense, **options, precision="highest")
    whole, out = (np.asarray(attend(q, k, v, deterministic=off)) for off in (True, False))
    kept = out != 0
    np.testing.assert_allclose(out, whole * kept / 0.75, rtol=1e-4)
    assert 0.68 < kept.mean() < 0.82
    assert (kept == kept[:1, :, :1]).all() == shared


def test_the_flax_example_learns(monkeypatch, capsys):
    pytest.importorskip("flax.nnx")
    monkeypatch.setattr(sys, "argv", ["example", "--length", "32", "--steps", "12"])
    runpy.run_path(
        str(Path(__file__).parents[1] / "examples/flax_training.py"), run_name="__main__"
    )
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first - 1 and decision_log.decisions()[0].backend == "flash"


def test_flaxs_default_dropout_on_explicit_axes(devices):
    q = np.random.default_rng(0).standard_normal((2, 16, 4, 8), "f4")
    attend = jax.jit(
        lambda q, k: levattn.flax_attention(
            q, k, k, dropout_rate=0.3, dropout_rng=jax.random.key(0)
        )
    )
    expected = attend(q, q[:, :, :2])
    with jax.set_mesh(make_mesh(devices, jax.sharding.AxisType.Explicit, data=2, model=2)):
        got = attend(*jax.device_put((q, q[:, :, :2]), jax.P("data", None, "model")))
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("attend", [levattn.dot_product_attention, levattn.flax_attention])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_an_empty_call_gives_an_empty_result_or_zeros(attend, batch, queries, keys):
    q, k = (jnp.ones((batch, length, 2, 8), "bfloat16") for length in (queries, keys))
    out, pull_back = jax.vjp(attend, q, k, k)
    assert (out.shape, out.dtype) == (q.shape, q.dtype) and not out.any()
    assert not any(x.any() for x in pull_back(q))


def test_a_traced_scale_is_as_accurate_as_a_constant():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 256, 2, 128))
    q, k, v = (jnp.asarray(x, "bfloat16") for x in (q * 11, k, v))  # logits of deviation 14
    exact = oracle.evaluate(None, q=q, k=k, v=v, scale=0.11)["out"]

    def error(out):
        assert out.dtype == q.dtype
        return np.linalg.norm(np.float32(out) - exact)

    def attend(scale):
        return levattn.dot_product_attention(q, k, v, scale=scale)

    assert error(jax.jit(attend)(0.11)) < 1.2 * error(attend(0.11))

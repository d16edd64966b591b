"""What the reference promises beyond the conformance suite, and the oracle that judges both."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn.backends.reference import factors
from levattn.backends.reference.tiling import Tiling
from levattn.machines import described, detection
from levattn.problem import arguments, oracle
from support.cases import (
    assert_matches,
    both_passes,
    case,
    documents,
    drawn,
    normal,
    quick_jit,
    split,
)

attend = functools.partial(levattn.attention, backend="reference", precision="highest")


def test_the_oracle_agrees_with_jax():
    call, d_out = case(length=40, dtype="float32", bias=normal(2, 4, 40, 40), window=9).draw()

    @jax.jit
    def theirs(floats):
        def dense(x):
            return jax.nn.dot_product_attention(
                x["q"], x["k"], x["v"], x["bias"], is_causal=True, local_window_size=(8, 0)
            )

        out, pull_back = jax.vjp(dense, floats)
        return {"out": out, **pull_back(d_out)[0]}

    with jax.default_matmul_precision("highest"):
        assert_matches(theirs(split(call)[0]), call, d_out)


def featureful():
    """A float64 call with every differentiable feature, a cotangent, and a direction to move in."""
    call, d_out = case(
        length=140,
        size=8,
        dtype="float64",
        soft_cap=2.0,
        dropout_rate=0.3,
        bias=normal(1, 4, 140, 140, dtype="float64"),
        sinks=normal(4),
        alibi_slopes=normal(4) / 20,
        causal_offset=-3,
        segment_ids=documents(2, 140, 40),
    ).draw()
    floats = split(call)[0]
    direction = {n: normal(*x.shape, dtype=x.dtype, seed=len(n)) for n, x in floats.items()}
    return call, d_out, direction


def slope(call, d_out, direction, step=1e-5):
    """Central differences of all the oracle's results."""

    def moved(by):
        floats = {name: call[name] + by * x.astype(float) for name, x in direction.items()}
        return oracle.evaluate(d_out, **call | floats)

    ahead, behind = moved(step), moved(-step)
    return {name: (ahead[name] - behind[name]) / (2 * step) for name in ahead}


def test_the_oracles_lse_and_its_gradient_agree_with_jax():
    call, (d_out, d_lse) = case(length=40, dtype="float32", kv_heads=4, return_lse=True).draw()

    def lse(q):
        scores = jnp.einsum("bqhd,bkhd->bqhk", q, call["k"], precision="highest") / 8
        return jax.nn.logsumexp(scores, -1, where=np.tri(40, dtype=bool)[None, :, None])

    expected, pull_back = jax.vjp(lse, call["q"])
    got = oracle.evaluate((0 * d_out, d_lse), **call)
    np.testing.assert_allclose(got["lse"], expected, atol=1e-5)
    np.testing.assert_allclose(got["q"], pull_back(d_lse)[0], atol=1e-5)


def test_dropout_drops_the_weights_that_it_dropped_in_every_release():
    v = np.eye(8, dtype=np.float32)[None, :, None]
    out = attend(0 * v, 0 * v, v, dropout_rate=0.5, dropout_key=jax.random.key(7))
    kept = oracle.kept_by_dropout(jax.random.key(7), 0.5, (1, 1), np.arange(8), 8)
    assert (
        np.packbits(out != 0).tolist()
        == np.packbits(kept).tolist()
        == [155, 219, 61, 21, 172, 149, 71, 63]
    )


@pytest.mark.parametrize("name", oracle.DIFFERENTIABLE)
def test_the_oracles_gradients_agree_with_differences(name):
    call, d_out, direction = featureful()
    expected = np.vdot(slope(call, d_out, {name: direction[name]})["out"], d_out)
    gradient = oracle.evaluate(d_out, **call)[name]
    assert np.vdot(gradient, direction[name]) == pytest.approx(expected, rel=1e-6)


def test_the_tolerance_rejects_one_leaked_key_and_nan():
    call, d_out = case(window=64).draw()
    leaky = oracle.evaluate(d_out, **call | {"window": 65})
    assert not any(deviation.ok for deviation in oracle.compare(leaky, d_out, **call).values())
    exact = oracle.evaluate(d_out, **call)
    exact["k"][0, 0, 0, 0] = np.nan
    verdicts = {name: d.ok for name, d in oracle.compare(exact, d_out, **call).items()}
    assert verdicts == {"out": True, "q": True, "k": False, "v": True}


def test_forward_mode_and_second_derivatives_in_float64():
    with jax.enable_x64():
        call, d_out, direction = featureful()

        def both_passes(floats):
            out, pull_back = jax.vjp(lambda floats: attend(**call | floats), floats)
            return {"out": out, **pull_back(d_out)[0]}

        @quick_jit
        def derivatives(floats):
            forward = jax.jvp(lambda floats: attend(**call | floats), (floats,), (direction,))[1]
            return forward, jax.jvp(both_passes, (floats,), (direction,))[1]

        forward, second = derivatives(split(call)[0])
        for name, expected in slope(call, d_out, direction).items():
            np.testing.assert_allclose(second[name], expected, atol=1e-6, rtol=1e-6, err_msg=name)
        np.testing.assert_allclose(forward, second["out"], atol=1e-12)


@pytest.mark.parametrize("remat", [jax.checkpoint, lambda layer: layer], ids=["remat", "plain"])
def test_memory_is_linear_in_length_within_a_scan_over_layers(remat):
    def loss(q, ids):
        def layer(q, _):
            return attend(q, q, q, causal=True, segment_ids=ids), None

        return jax.lax.scan(remat(layer), q, length=2)[0].sum()

    def scratch(length):
        q = jax.ShapeDtypeStruct((1, length, 1, 32), jnp.float32)
        ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
        return (
            quick_jit(jax.grad(loss)).lower(q, ids).compile().memory_analysis().temp_size_in_bytes
        )

    assert scratch(65536) <= 10 * scratch(8192)


def test_emptied_tiles_are_not_computed_in_either_pass():
    """NaN in a tile that is only masked would spread through the products."""
    call, d_out = case(length=256, dtype="float32").draw()
    call["v"][:, 128:] = call["k"][:, 128:] = np.nan

    @quick_jit
    def both_passes(q):
        out, pull_back = jax.vjp(lambda q: attend(**call | {"q": q}), q)
        return jnp.stack([out, *pull_back(d_out)])

    results = both_passes(call["q"])
    assert np.isfinite(results[:, :, :128]).all()
    assert np.isnan(results[:, :, 128:]).all()


@pytest.mark.parametrize(("padding", "tiles"), [(0, 4), (12, 5), (40, 7)])
def test_padding_that_comes_back_moves_no_document_while_it_fits_a_block(padding, tiles):
    positions = np.arange(512)
    ids = np.where(positions % 128 < 128 - padding, positions // 128, -1).astype("i4")
    call, _ = case(batch=1, length=512, segment_ids=ids).draw()
    problem, operands = arguments.normalise(**call)

    @quick_jit
    def count(operands):
        tiling = Tiling(problem, detection.current(), operands)
        return jax.lax.map(tiling.occupied, tiling.rows.indices()).sum()

    assert count(operands) == tiles


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES["h100"])


@pytest.mark.parametrize("name", ["large-logits", "packed-one-token-each", "float16-window-packed"])
def test_float16_scores_match_the_oracle(as_on_a_gpu, name):
    call, d_out = drawn(name)
    call = call | {"precise_gradients": False}
    assert_matches(both_passes("reference", call)(call, d_out), call, d_out)


@pytest.mark.parametrize(
    ("queries", "keys", "rounded"), [(1, 9, False), (9, 1, False), (2, 2, True)]
)
def test_only_a_product_of_two_matrices_has_a_16_bit_result(as_on_a_gpu, queries, keys, rounded):
    call, d_out = case(length=queries, kv_length=keys, heads=1, kv_heads=1, causal=False).draw()
    # With a cap, which keeps a single key from being served as a copy.
    call = call | {"precise_gradients": False, "soft_cap": 30.0}
    program = both_passes("reference", call).compiled.trace(*split(call)[:2], d_out).jaxpr
    results = set(re.findall(r":(\w+)\[[\d,]*\] = dot_general", str(program)))
    assert results == ({"f32", "f16", "bf16"} if rounded else {"f32"})


def test_float16_scores_are_as_precise_in_rows_of_any_magnitude():
    magnitudes = 10.0 ** np.arange(-18, 19)[:, None]
    rows = (normal(37, 256) * magnitudes).astype(jnp.bfloat16)
    rows[0], rows[1] = 0, -1.99
    values, gains = jax.device_get(jax.jit(factors.in_float16)(rows))
    exact = rows.astype(float) @ rows.astype(float).T
    got = (values @ values.T).astype(float) * gains[:, None] * gains
    lengths = np.sqrt(np.diag(exact))
    assert (np.abs(got - exact) <= 2**-11 * lengths[:, None] * lengths).all()

"""The one suite that every backend runs. Select one with `-k flash`, `-k cudnn` or `-k reference`.

A backend is skipped only on hardware that it does not support. Otherwise it matches the oracle,
or declines the call with a reason while tracing.
"""

import dataclasses
import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
import peaked
from levattn import request
from levattn.backends import checkpoint_names
from levattn.machines import detection
from levattn.problem import oracle
from support import standard_fused
from support.cases import (
    CASES,
    MAY_DECLINE,
    NAMES,
    PACKED,
    anywhere,
    assert_matches,
    both_passes,
    by_name,
    case,
    checker_of,
    drawn,
    normal,
    passes_of,
    patches,
    problem_of,
    quick_jit,
    runs,
    split,
)
from support.choices import select
from support.hardware import skip_unless_hardware_runs

pytestmark = pytest.mark.sampled(but="flash", every=7)

SAVE_ATTENTION = jax.checkpoint_policies.save_only_these_names(
    checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP
)


@pytest.fixture(params=["reference", "flash", "cudnn"])
def backend(request):
    skip_unless_hardware_runs(request.param)
    return request.param


def declines(backend, call):
    """Whether it declines the call. If so, it has the right to, and says why."""
    problem = problem_of(call)
    decision = select(problem, detection.current(), request.parse(backend))
    if decision.backend is not None:
        return False
    assert MAY_DECLINE[backend](problem, detection.current()), str(decision)
    floats, arrays, static = split(call)
    with pytest.raises(levattn.BackendUnavailableError, match=rf"{backend}: .+\. Fix: "):
        jax.eval_shape(lambda x: levattn.attention(**x, **static, backend=backend), floats | arrays)
    return True


def changed(call, positions, *names):
    """The call with other values at these positions of the named arrays."""
    copies = {name: call[name].copy() for name in names}
    for array in copies.values():
        array[:, positions] = 1 - array[:, positions]
    return call | copies


@pytest.mark.parametrize("name", NAMES)
def test_matches_the_oracle(backend, name):
    call, d_out = drawn(name)
    if not declines(backend, call):
        checker_of(name)(passes_of(backend, name)(call, d_out))


def forward_alone(backend, call):
    floats, arrays, static = split(call)
    attend = functools.partial(levattn.attention, **static, backend=backend)
    return jax.device_get(by_name(quick_jit(attend)(**floats, **arrays)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["step-everything", "step-256-group-20", "split-keys"])
def test_a_call_without_gradients_matches_the_oracle(backend, name, dtype):
    call, _ = dataclasses.replace(CASES[name], dtype=dtype).draw()
    if not declines(backend, call := call | {"precision": "default"}):
        assert_matches(forward_alone(backend, call), call, None)


@pytest.mark.parametrize(
    "name", ["everything-64-bfloat16", "everything-dense-64-bfloat16", "packed"]
)
def test_needs_no_implicit_promotion(backend, name):
    call, d_out = drawn(name)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        if not declines(backend, call):
            assert both_passes(backend, call).compiled.trace(*split(call)[:2], d_out).out_info


@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_finite_bias_on_all_keys_leaves_the_gradients_right(backend, hidden, dtype):
    """As for a padded query under an additive mask."""
    q, k = np.zeros((1, 1, 1, 64), jnp.dtype(dtype)), np.zeros((1, 8, 1, 64), jnp.dtype(dtype))
    call = {"q": q, "k": k, "v": k + 1, "bias": np.full(8, hidden, "f4"), "precision": "default"}
    if not declines(backend, call):
        got = both_passes(backend, call)(call, q + 1)
        np.testing.assert_allclose(got["out"].astype("f4"), 1, rtol=1e-3)
        np.testing.assert_allclose(got["v"].astype("f4"), 1 / 8, rtol=2e-3)


@pytest.mark.parametrize(
    "options",
    [{}, {"mask": np.ones((192, 192), bool)}, {"segment_ids": runs([(0, 64), (1, 27), (2, 101)])}],
    ids=["no", "dense", "packed"],
)
def test_very_low_logits_give_finite_gradients(backend, options):
    call, d_out = case(batch=1, length=192, heads=1, kv_heads=1, causal=False, **options).draw()
    call["q"][..., 0], call["k"][..., 0] = 1, -960
    assert_matches(both_passes(backend, call)(call, d_out), call, d_out)


@pytest.mark.parametrize("element", [3e4, -1.5e5, 1e17])
@pytest.mark.parametrize("size", [64, 128])
def test_huge_equal_logits_give_the_running_mean(backend, element, size):
    v = case(batch=1, length=400, heads=2, size=size).draw()[0]["v"]
    q, k = np.full_like(v, abs(element)), np.full_like(v, element)
    out = quick_jit(functools.partial(levattn.attention, causal=True, backend=backend))(q, k, v)
    mean = v.astype("f4").cumsum(1) / np.arange(1, 401)[:, None, None]
    np.testing.assert_allclose(np.asarray(out, "f4"), mean, atol=2e-2)


@pytest.mark.parametrize(("size", "dtype"), [(64, "bfloat16"), (128, "float32"), (256, "bfloat16")])
def test_huge_logits_leave_the_gradients_right(backend, size, dtype):
    call, d_out = case(length=400, size=size, dtype=dtype, precision="default").draw()
    if not declines(backend, call):
        run, share = both_passes(backend, call), 1 / np.arange(1, 401)[:, None, None]
        by_head = (d_out.astype("f4") * share)[:, ::-1].cumsum(1)[:, ::-1]
        for element in (64.0, 2.0**14, -(2.0**17), 2.0**50):
            equal = {"q": abs(element), "k": element}
            got = run(call | {n: np.full_like(call[n], x) for n, x in equal.items()}, d_out)
            expected = by_head.reshape(2, 400, 2, 2, size).sum(3)
            np.testing.assert_allclose(got["v"].astype("f4"), expected, atol=3e-2, rtol=1e-2)
            assert all(np.isfinite(x.astype("f4")).all() for x in got.values())


@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(2, 1100, 64), (70, 1100, 64), (40, 40, 64), (40, 1100, 256)]
)
def test_huge_logits_on_few_queries_weigh_all_keys_alike(backend, queries, keys, size):
    call, d_out = case(length=queries, kv_length=keys, kv_heads=4, size=size, causal=False).draw()
    run = both_passes(backend, call)
    for element in (2.0**14, -(2.0**17)):
        equal = {"q": abs(element), "k": element}
        got = run(call | {n: np.full_like(call[n], x) for n, x in equal.items()}, d_out)
        mean, share = call["v"].astype("f4").mean(1), d_out.astype("f4").sum(1) / keys
        np.testing.assert_allclose(got["out"][:, -1].astype("f4"), mean, atol=1e-3, rtol=1e-2)
        np.testing.assert_allclose(got["v"][:, -1].astype("f4"), share, atol=1e-4, rtol=2e-2)


@pytest.mark.parametrize("array", ["q", "k", "v", "d_out"])
def test_a_float32_outlier_spoils_no_other_document(backend, array):
    ids = runs([(0, 90), (1, 110)])
    call, d_out = case(batch=1, dtype="float32", precision="default", segment_ids=ids).draw()
    if not declines(backend, call):
        run = both_passes(backend, call)
        before = run(call, d_out)
        for outlier in (1e5, 1e8, 1e10, 1e12, 1e30):
            (call | {"d_out": d_out})[array][0, 150, 0, 0] = outlier
            for name, x in run(call, d_out).items():
                np.testing.assert_allclose(x[:, :90], before[name][:, :90], atol=1e-2, err_msg=name)


@functools.cache
def peaked_row(name):
    """A call, a cotangent, the exact results and those of standard fused attention."""
    floats, d_out = peaked.draw(name, 1024, jnp.bfloat16)
    floats, d_out = {n: x[:, :, : x.shape[2] // 2] for n, x in floats.items()}, d_out[:, :, :4]
    exact = oracle.evaluate(d_out, **{n: x.astype("f4") for n, x in floats.items()}, causal=True)
    return floats | {"causal": True}, d_out, exact, standard_fused.run(**floats, d_out=d_out)


@functools.cache
def peaked_passes(backend):
    """The rows differ only in their values."""
    return both_passes(backend, peaked_row(next(iter(peaked.CHANGES)))[0])


@pytest.mark.parametrize("name", peaked.CHANGES)
def test_peaked_rows_err_no_more_than_in_standard_fused_attention(backend, name):
    call, d_out, expected, standard = peaked_row(name)
    got = peaked_passes(backend)(call, d_out)
    for array, exact in expected.items():
        ours, theirs = (np.linalg.norm(x[array].astype("f4") - exact) for x in (got, standard))
        # cuDNN rounds each head's dk and dv before it sums a group: one more error of that size.
        # On a GPU the reference stores d_out . v - delta in 16 bits, which dq and dk inherit.
        is_gpu = jax.default_backend() == "gpu"
        twice = {"cudnn": ("k", "v"), "reference": ("q", "k") if is_gpu else ()}
        roundings = 2 if array in twice.get(backend, ()) else 1
        assert ours <= 1.1 * roundings**0.5 * theirs, array


_IN_USE = np.array([[200], [0], [129]], np.int32)
CACHES = {
    "offset": {"causal_offset": _IN_USE[:, 0] - 70},
    "ranges": {"causal": False, "key_ranges": (None, _IN_USE)},
    "ranges-256": {"causal": False, "key_ranges": (None, _IN_USE), "size": 256},
    "one-tile": {"causal_offset": _IN_USE[:, 0] - 60, "length": 60, "kv_heads": 4, "size": 256},
    "mask": {"causal": False, "mask": (np.arange(450) < _IN_USE)[:, None, None]},
    "capped": {"causal_offset": _IN_USE[:, 0] - 70, "soft_cap": 5.0, "size": 128},
    "float32": {"causal_offset": _IN_USE[:, 0] - 70, "dtype": "float32", "precision": "default"},
    "bias": {"causal_offset": _IN_USE[:, 0] - 70, "bias": normal(70, 450), "deterministic": True},
}


@pytest.mark.parametrize("name", CACHES)
def test_unused_slots_of_a_cache_may_hold_nan(backend, name):
    call, d_out = case(**{"batch": 3, "length": 70, "kv_length": 450} | CACHES[name]).draw()
    if not declines(backend, call):
        unused = (np.arange(450) >= _IN_USE)[:, :, None, None]
        soiled = {n: np.where(unused, np.nan, call[n]).astype(call[n].dtype) for n in "kv"}
        assert_matches(both_passes(backend, call)(call | soiled, d_out), call, d_out)


_USED = (np.arange(450) < _IN_USE)[:, None, None]
STEPS = {
    "ranges": {"key_ranges": (None, _IN_USE)},
    "mask": {"mask": _USED},
    "bias": {"bias": np.where(_USED, 0, -np.inf).astype("f4"), "dtype": "float32"},
}


@pytest.mark.parametrize("name", STEPS)
def test_a_decoding_steps_unused_slots_may_hold_nan(backend, name):
    shape = {"batch": 3, "length": 1, "kv_length": 450, "causal": False, "precision": "default"}
    call, _ = case(**shape, **STEPS[name]).draw()
    if not declines(backend, call):
        used = _USED[:, 0, 0, :, None, None]
        soiled = {n: np.where(used, call[n], np.nan).astype(call[n].dtype) for n in "kv"}
        assert_matches(forward_alone(backend, call | soiled), call, None)


_KEYS = np.arange(200)
_OTHER_ID = np.zeros((2, 200), "i4"), np.int32([(_KEYS >= 90) & (_KEYS < 150)] * 2)
HIDDEN_FROM_90 = {
    "ids and ranges": {"segment_ids": _OTHER_ID, "key_ranges": (None, 140)},
    "an id that comes back, and ranges": {
        "segment_ids": runs(*[[(0, 40), (1, 50), (0, 110)]] * 2),
        "key_ranges": (None, 90),
    },
    "ids and a mask of keys": {"segment_ids": _OTHER_ID, "mask": _KEYS < 140},
    "ranges and a mask of pairs": {
        "key_ranges": (None, np.where(_KEYS % 2, 90, 200)),
        "mask": (_KEYS[:, None] % 2 == 1) | (_KEYS < 90),
    },
    "a bias of -inf": {"bias": np.where(_KEYS < 90, 0, -np.inf).astype("f4")},
}


@pytest.mark.parametrize("name", HIDDEN_FROM_90)
def test_any_mix_of_arguments_may_hide_unused_slots(backend, name):
    call, d_out = case(causal=False, **HIDDEN_FROM_90[name]).draw()
    if not declines(backend, call):
        soiled = {n: call[n].copy() for n in "kv"}
        soiled["k"][:, 90:] = soiled["v"][:, 90:] = np.nan
        assert_matches(both_passes(backend, call)(call | soiled, d_out), call, d_out)


@pytest.mark.parametrize("window", ["window", "bidirectional_window"])
def test_a_decoding_step_under_a_window_is_the_last_row_of_the_whole_call(backend, window):
    call, _ = case(**{window: 16}).draw()
    q, k, v = (call.pop(name) for name in "qkv")
    attend = functools.partial(levattn.attention, k=k, v=v, backend=backend, **call)
    step, whole = quick_jit(lambda: (attend(q[:, -1:], causal_offset=199), attend(q)))()
    np.testing.assert_allclose(np.float32(step), np.float32(whole[:, -1:]), atol=2e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_merged_parts_match_the_whole(backend, dtype):
    """The first queries see nothing in any part, and most see nothing in some."""
    options = {"causal_offset": -5, "segment_ids": PACKED, "return_lse": True}
    call, d_out = case(dtype=dtype, precision="default", **options).draw()
    if declines(backend, call):
        return

    def in_parts(attend):
        def merged(floats, arrays):
            parts = ((None, 50), (50, 50), (50, 131), (131, None))
            return levattn.merge(*(attend(floats, arrays | {"key_ranges": r}) for r in parts))

        return merged

    got = both_passes(backend, call, in_parts)(call, d_out)
    assert np.isneginf(got["lse"][:, :5]).all()
    assert_matches(got, call, d_out)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_drops_at_its_rate_and_independently(backend, rate):
    """With equal weights and v the identity, the output shows each choice."""
    v = np.broadcast_to(np.eye(128, dtype=jnp.bfloat16)[None, :, None], (2, 128, 4, 128))
    call = {"q": 0 * v, "k": 0 * v, "v": v, "dropout_rate": rate, "dropout_key": jax.random.key(3)}
    if declines(backend, call):
        return
    out = np.asarray(quick_jit(lambda: levattn.attention(**call, backend=backend))(), "f4")
    np.testing.assert_allclose(out[out != 0], 1 / (128 * (1 - rate)), rtol=2**-7)
    dropped = out == 0
    noise = 4 * (rate * (1 - rate) / dropped.size) ** 0.5
    assert abs(dropped.mean() - rate) < noise
    for axis in range(4):
        assert abs((dropped & np.roll(dropped, 1, axis)).mean() - rate**2) < 2 * noise, axis


def test_nothing_crosses_between_documents(backend):
    call, d_out = case(batch=1, length=128, segment_ids=runs([(0, 50), (1, 78)])).draw()
    d_out[:, :50] = 0
    run = both_passes(backend, call)
    before, after = run(call, d_out), run(changed(call, slice(50), "k", "v"), d_out)
    assert (before["out"][:, :50] != after["out"][:, :50]).any()
    assert (before["out"][:, 50:] == after["out"][:, 50:]).all()
    for name in "qkv":
        assert not before[name][:, :50].any(), name
        assert before[name][:, 50:].any(), name


def test_a_window_is_causal_by_itself(backend):
    call, d_out = case(length=128, causal=False, window=4).draw()
    run = both_passes(backend, call)
    before, after = run(call, d_out), run(changed(call, -1, "k", "v"), d_out)
    assert (before["out"][:, :-1] == after["out"][:, :-1]).all()
    assert_matches(before, call, d_out)


@pytest.mark.parametrize("window", [1, 2, 3, 63, 64, 65])
def test_a_window_holds_exactly_its_keys(backend, window):
    identity = np.eye(128, dtype=jnp.bfloat16)[None, :, None]
    attend = jax.jit(functools.partial(levattn.attention, window=window, backend=backend))
    out = np.asarray(attend(np.zeros_like(identity), np.zeros_like(identity), identity))[0, :, 0]
    i, j = np.indices(out.shape)
    np.testing.assert_array_equal(out != 0, (j <= i) & (j > i - window))


def soil_memory():
    """Leaves NaN in the blocks that the allocator hands out next."""
    sizes = [2**power for power in range(8, 23) for _ in range(3)]
    jax.block_until_ready([jax.device_put(np.full(n, 255, np.uint8)) for n in sizes])


@pytest.mark.parametrize("size", [64, 128])
def test_a_query_that_sees_no_key_gives_zeros(backend, size):
    q_ids = runs([(9, 140), (0, 100), (8, 1), (1, 59)], [(5, 300)])
    kv_ids = runs([(0, 150), (7, 10), (1, 140)], [(6, 300)])
    call, d_out = case(length=300, size=size, segment_ids=(q_ids, kv_ids)).draw()
    run = both_passes(backend, call)
    for _ in range(3):
        soil_memory()
        got = run(call, d_out)
        assert_matches(got, call, d_out)
        assert not got["out"][q_ids > 1].any() and not got["q"][q_ids > 1].any()
        assert not got["k"][kv_ids > 1].any() and not got["v"][kv_ids > 1].any()


def test_dropout_follows_the_key_and_leaks_no_future(backend):
    call, d_out = case(dropout_rate=0.5).draw()
    for name in "qkv":
        call[name][1] = call[name][0]
    if declines(backend, call):
        return
    run = both_passes(backend, call)
    out = run(call, d_out)["out"]
    assert (run(call, d_out)["out"] == out).all()
    assert (run(call | {"dropout_key": jax.random.key(1)}, d_out)["out"] != out).mean() > 0.9
    assert (out[0] != out[1]).mean() > 0.9, "equal examples, as on two shards, drop differently"
    later = run(changed(call, slice(120, None), "k", "v"), d_out)["out"]
    assert (later[:, :120] == out[:, :120]).all()


def test_dropout_is_the_same_under_remat(backend):
    call, d_out = case(dropout_rate=0.5, segment_ids=PACKED).draw()
    if not declines(backend, call):
        assert_matches(both_passes(backend, call, jax.checkpoint)(call, d_out), call, d_out)


def test_a_dropout_rate_of_zero_ignores_the_key(backend):
    call, d_out = case().draw()
    keyed = call | {"dropout_rate": 0.0, "dropout_key": jax.random.key(0)}
    assert_matches(both_passes(backend, keyed)(keyed, d_out), call, d_out)


@pytest.mark.parametrize("size", [64, 128])
def test_determinism_gives_equal_bits(backend, size):
    call, d_out = case(batch=1, length=1100, size=size, deterministic=True).draw()
    if declines(backend, call):
        return
    run = both_passes(backend, call)
    first = run(call, d_out)
    for _ in range(4):
        soil_memory()
        for name, again in run(call, d_out).items():
            assert again.tobytes() == first[name].tobytes(), name


def test_runs_outside_jit(backend):
    call, d_out = case(length=100).draw()
    attend = functools.partial(levattn.attention, causal=True, backend=backend)
    out, pull_back = jax.vjp(attend, call["q"], call["k"], call["v"])
    assert_matches(dict(zip("qkv", pull_back(d_out), strict=True), out=out), call, d_out)


def under_vmap(attend):
    def mapped(*inputs):
        stacked = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), inputs)
        return jax.tree.map(jnp.concatenate, jax.vmap(attend)(*stacked))

    return mapped


def under_nested_vmap(attend):
    """Over groups of query heads, which share their keys and ids, within a vmap over examples."""

    def over_queries(floats, arrays):
        q = floats["q"].reshape(*floats["q"].shape[:2], 2, 2, -1)
        out = jax.vmap(lambda q: attend(floats | {"q": q}, arrays), 3, 3)(q)
        return out.reshape(floats["q"].shape)

    return under_vmap(over_queries)


def under_scan(attend, **remat):
    def scanned(*inputs):
        stacked = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), inputs)
        results = jax.lax.map(lambda x: jax.checkpoint(attend, **remat)(*x), stacked)
        return jax.tree.map(jnp.concatenate, results)

    return scanned


def under_shard_map(attend):
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    return jax.shard_map(attend, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))


TRANSFORMS = {
    "vmap": under_vmap,
    "nested-vmap": under_nested_vmap,
    "scan-remat": under_scan,
    "scan-saved": functools.partial(under_scan, policy=SAVE_ATTENTION),
    "shard-map": under_shard_map,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_matches_under_a_transformation(backend, name):
    call, d_out = case(batch=4, segment_ids=np.concatenate([PACKED, PACKED[:, ::-1]])).draw()
    assert_matches(both_passes(backend, call, TRANSFORMS[name])(call, d_out), call, d_out)


@pytest.mark.parametrize("name", ["vmap", "scan-saved", "shard-map"])
def test_ranges_a_mask_and_the_lse_under_a_transformation(backend, name):
    options = {"key_ranges": anywhere(4, 200, keys=200), "mask": patches(4, 1, 200, 200)}
    call, d_out = case(batch=4, return_lse=True, **options).draw()
    assert_matches(both_passes(backend, call, TRANSFORMS[name])(call, d_out), call, d_out)


def test_vmap_shares_a_mask_and_a_bias_that_it_does_not_map(backend):
    call, d_out = case(batch=4, mask=patches(200, 200), bias=normal(4, 200, 200)).draw()

    def over_examples(attend):
        def mapped(floats, arrays):
            one = lambda qkv: attend(floats | qkv, arrays)  # noqa: E731
            return jax.vmap(one)({name: floats[name][:, None] for name in "qkv"})[:, 0]

        return mapped

    if not declines(backend, call):
        assert_matches(both_passes(backend, call, over_examples)(call, d_out), call, d_out)


def count_forward_calls(jaxpr):
    """The reference's is a jitted function; a fused one's is a primitive or an FFI target."""
    count = 0
    for equation in jaxpr.eqns:
        params = equation.params
        if "branches" in params:  # the second is the detour for rare inputs
            params = {"usual": params["branches"][0]}
        name = params.get("target_name") or params.get("name") or equation.primitive.name
        inner = sum(map(count_forward_calls, jax.extend.core.jaxprs_in_params(params)))
        count += inner or "forward" in name or name.endswith("attention_fwd")
    return count


@pytest.mark.parametrize(("policy", "calls"), [(None, 2), (SAVE_ATTENTION, 1)], ids=["no", "yes"])
def test_a_saving_policy_spares_the_second_forward(backend, policy, calls):
    def loss(q):
        @functools.partial(jax.checkpoint, policy=policy)
        def layer(q, _):
            out = levattn.attention(q, q, q, causal=True, segment_ids=PACKED, backend=backend)
            return jnp.sin(out), None

        return jax.lax.scan(layer, q, length=3)[0].sum()

    step = jax.make_jaxpr(jax.value_and_grad(loss))(case().draw()[0]["q"])
    assert count_forward_calls(step.jaxpr) == calls


DERIVATIVES = {
    "jvp": lambda attend: lambda q, d: jax.jvp(attend, (q,), (d,))[1],
    "jvp-of-vmap": lambda attend: (
        lambda q, d: jax.jvp(jax.vmap(attend), (q[None],), (d[None],))[1][0]
    ),
    "grad-of-grad": lambda attend: jax.grad(functools.partial(dq_norm, attend), 0),
    "grad-of-cotangent": lambda attend: jax.grad(functools.partial(dq_norm, attend), 1),
    "grad-of-scanned-grad": lambda attend: jax.grad(
        functools.partial(dq_norm, lambda q: jax.lax.map(attend, q[None])[0])
    ),
}


def dq_norm(attend, q, d_out):
    return jnp.square(jax.vjp(attend, q)[1](d_out)[0].astype("f4")).sum()


@functools.cache
def jaxs_own_derivative(kind):
    call, d_out = case(batch=1, length=64, dtype="float16").draw()
    q, k, v = (call[name].astype("f4") for name in "qkv")
    attend = functools.partial(jax.nn.dot_product_attention, key=k, value=v, is_causal=True)
    return call, d_out, quick_jit(DERIVATIVES[kind](attend))(q, d_out.astype("f4"))


@pytest.mark.parametrize("kind", DERIVATIVES)
def test_other_derivatives_agree_with_jaxs_own_attention(backend, kind):
    call, d_out, expected = jaxs_own_derivative(kind)

    def ours(q):
        return levattn.attention(q, call["k"], call["v"], causal=True, backend=backend)

    got = quick_jit(DERIVATIVES[kind](ours))(call["q"], d_out)
    assert np.linalg.norm(got - expected) < 2**-8 * np.linalg.norm(expected)


def test_forward_mode_passes_a_stopped_gradient(backend):
    call, d_out = case(batch=1, length=64).draw()

    def gated(q):
        return q * jax.lax.stop_gradient(levattn.attention(**call | {"q": q}, backend=backend))

    out = levattn.attention(**call, backend=backend)
    np.testing.assert_array_equal(jax.jvp(gated, (call["q"],), (d_out,))[1], d_out * out)


def assert_last_row_matches(backend, batch, length, heads, size):
    """All rows but the last hold zeros, and none of them leaves the device."""
    call, d_out = case(batch=1, length=length, heads=heads, kv_heads=heads, size=size).draw()
    whole = jax.ShapeDtypeStruct((batch, length, heads, size), jnp.bfloat16)
    if declines(backend, call | dict.fromkeys("qkv", whole)):
        return

    def as_last_row(attend):
        def padded(floats, arrays):
            widths = [(batch - 1, 0), (0, 0), (0, 0), (0, 0)]
            return attend(jax.tree.map(lambda x: jnp.pad(x, widths), floats), arrays)[-1:]

        return padded

    assert_matches(both_passes(backend, call, as_last_row)(call, d_out), call, d_out)


def test_a_batch_of_65536(backend):
    assert_last_row_matches(backend, batch=65536, length=3, heads=1, size=8)


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(backend):
    assert_last_row_matches(backend, batch=8200, length=256, heads=8, size=128)


@pytest.mark.huge
def test_128k_tokens_in_one_row(backend):
    length = 2**17
    ids = runs([(0, 1), (1, 100_000), (2, length - 100_001)])
    call, d_out = case(batch=1, length=length, heads=2, kv_heads=1, segment_ids=ids).draw()
    if declines(backend, call):
        return
    # Only these queries get a cotangent, so the oracle needs no others.
    sample = np.arange(length - 1, 0, -1021)
    sparse = np.zeros_like(d_out)
    sparse[:, sample] = d_out[:, sample]
    got = both_passes(backend, call)(call, sparse)
    got |= {name: got[name][:, sample] for name in ("out", "q")}
    call |= {"q": call["q"][:, sample], "segment_ids": (ids[:, sample], ids), "positions": sample}
    assert_matches(got, call, d_out[:, sample])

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
from levattn import machines, request
from levattn.backends import checkpoint_names
from levattn.machines import environment
from levattn.selection import probe, select
from support.cases import (
    CASES,
    MAY_DECLINE,
    PACKED,
    assert_matches,
    both_passes,
    case,
    problem_of,
    runs,
    split,
)

SAVE_ATTENTION = jax.checkpoint_policies.save_only_these_names(
    checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP
)


@functools.cache
def unsupported_hardware(backend):
    """Why this kind of machine cannot run the backend, however well it is installed."""
    here = environment.current()
    if here.compute_capability is None:
        sound = dataclasses.replace(machines.MACHINES["cpu"], platform=here.platform)
    else:
        sound = machines.gpu(here.device_kind, here.compute_capability)
    sound = dataclasses.replace(sound, xla_deterministic=here.xla_deterministic)
    decision = select(problem_of(case().draw()[0]), sound, request.parse(backend))
    return "; ".join(objection.reason for _, objection in decision.passed_over)


@pytest.fixture(params=["reference", "flash", "cudnn"])
def backend(request, monkeypatch):
    if reason := unsupported_hardware(request.param):
        pytest.skip(f"{request.param} {reason}")
    # A failed probe would stand in for every test's own failure.
    monkeypatch.setenv(probe.OFF_SWITCH, "1")
    return request.param


def declines(backend, call):
    """Whether it declines the call. If so, it has the right to, and says why."""
    problem = problem_of(call)
    decision = select(problem, environment.current(), request.parse(backend))
    if decision.backend is not None:
        return False
    assert MAY_DECLINE[backend](problem, environment.current()), str(decision)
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


@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(backend, name):
    call, d_out = CASES[name].draw()
    if not declines(backend, call):
        assert_matches(both_passes(backend, call)(call, d_out), call, d_out)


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
        return jnp.concatenate(jax.vmap(attend)(*stacked))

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
        return jnp.concatenate(jax.lax.map(lambda x: jax.checkpoint(attend, **remat)(*x), stacked))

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


def count_forward_calls(jaxpr):
    """The reference's is a jitted function; a fused one's is a primitive or an FFI target."""
    count = 0
    for equation in jaxpr.eqns:
        params = equation.params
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


@pytest.mark.parametrize("kind", ["jvp", "jitted-jvp", "grad-of-grad", "grad-of-cotangent"])
def test_other_derivatives_exist_or_name_the_way_out(backend, kind):
    """test_reference.py checks their values."""
    call, d_out = case(length=64).draw()

    def attend(q):
        return levattn.attention(**call | {"q": q}, backend=backend)

    def dq_norm(q, d_out):
        return jnp.square(jax.vjp(attend, q)[1](d_out)[0]).sum()

    derivative = {
        "jvp": lambda q, d: jax.jvp(attend, (q,), (d,))[1],
        "jitted-jvp": lambda q, d: jax.jvp(jax.jit(attend), (q,), (d,))[1],
        "grad-of-grad": jax.grad(dq_norm, 0),
        "grad-of-cotangent": jax.grad(dq_norm, 1),
    }[kind]
    if backend == "reference":
        assert jax.jit(derivative).lower(call["q"], d_out).out_info.shape == d_out.shape
    else:
        with pytest.raises(NotImplementedError, match=f"{backend} backend .*Fix: .*reference"):
            jax.jit(derivative).lower(call["q"], d_out)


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

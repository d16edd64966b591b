"""`levattn.attention` on meshes: one device's results, local shapes, and no needless traffic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import levattn
from levattn import decision_log
from levattn.backends import checkpoint_names
from levattn.backends.cudnn import packed
from levattn.machines import detection
from levattn.machines.described import MACHINES
from levattn.problem import oracle
from levattn.request import AttentionBackend
from support.cases import anywhere
from support.meshes import (
    arrays,
    assert_exact,
    collectives,
    documents,
    make_mesh,
    normal,
    run_on,
    with_gradients,
)

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.fixture(params=["flash", "reference"])
def each_backend(request):
    levattn.enable(request.param)


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize(("kind", "tell"), [(AUTO, True), (AUTO, False), (EXPLICIT, False)])
def test_data_and_tensor_parallel_send_nothing(devices, kind, tell):
    mesh, spec = make_mesh(devices, kind, data=2, model=2), P("data", None, "model")
    local, traffic = run_on(
        mesh,
        spec,
        spec,
        *arrays(),
        tell=tell,
        causal=True,
        segment_ids=documents(4, 32),
        dropout_rate=0.3,
        dropout_key=jax.random.key(0),
    )
    assert (local.batch, local.q_len, local.heads, local.kv_heads) == (2, 32, 2, 1)
    assert not traffic


def test_a_mesh_with_both_kinds_of_axes(devices):
    mesh, spec = make_mesh(devices, (EXPLICIT, AUTO), data=2, model=2), P("data", None, "model")
    local, traffic = run_on(mesh, spec, spec, *arrays(), tell=False, causal=True)
    assert (local.batch, local.heads) == (2, 2)
    assert not traffic


@pytest.mark.parametrize("saved", [(), (checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP)])
@pytest.mark.parametrize("scanned", ["q", "k"])
def test_under_scan_and_remat(devices, scanned, saved):
    """JAX hoists what the loop does not change, which cuts the `shard_map` in two."""
    inputs, d_out = arrays()
    options = {"causal": True, "segment_ids": documents(4, 32)}

    def attend(x):
        def layer(total, one):
            return total + levattn.attention(**x | {scanned: one}, **options) / 2, None

        policy = jax.checkpoint_policies.save_only_these_names(*saved)
        layers = jnp.stack([x[scanned]] * 2)
        return jax.lax.scan(jax.checkpoint(layer, policy=policy), 0 * x["q"], layers)[0]

    with jax.set_mesh(make_mesh(devices, data=2, context=2)):
        assert_exact(with_gradients(attend)(inputs, d_out), d_out, **inputs, **options)


def test_an_idle_axis_sends_nothing(devices):
    mesh = make_mesh(devices, data=2, expert=2)
    local, traffic = run_on(mesh, P("data"), P("data"), *arrays(), causal=True)
    assert (local.batch, local.heads) == (2, 4)
    assert not traffic


@pytest.mark.parametrize(
    ("kind", "heads", "kv_heads", "shards", "local_heads"),
    [(AUTO, 4, 1, 2, (2, 1)), (EXPLICIT, 8, 2, 4, (2, 1)), (AUTO, 12, 3, 2, (6, 3))],
)
def test_key_heads_that_the_shards_must_share(devices, kind, heads, kv_heads, shards, local_heads):
    mesh = make_mesh(devices, kind, data=4 // shards, model=shards)
    inputs, d_out = arrays(heads=heads, kv_heads=kv_heads)
    inputs["sinks"] = normal(heads)
    local, traffic = run_on(mesh, P("data", None, "model"), P("data"), inputs, d_out, causal=True)
    assert (local.heads, local.kv_heads) == local_heads
    assert set(traffic) == {"all-reduce"}  # of the shared keys', values' and sinks' gradients


def test_sizes_that_the_mesh_does_not_divide_stay_whole(devices):
    inputs, d_out = arrays(batch=3, heads=3, kv_heads=1)
    with jax.set_mesh(make_mesh(devices, data=2, model=2)):
        results = with_gradients(lambda x: levattn.attention(**x, causal=True))(inputs, d_out)
    assert_exact(results, d_out, **inputs, causal=True)
    assert [(d.problem.batch, d.problem.heads) for d in decision_log.decisions()] == [(3, 3)]


@pytest.mark.parametrize("backend", [AttentionBackend.FLASH, AttentionBackend.CUDNN])
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_fused_backends_trace_with_local_shapes(monkeypatch, backend, kind):
    monkeypatch.setattr(
        detection, "holding", lambda _: MACHINES["h100" if backend == "cudnn" else "cpu"]
    )
    monkeypatch.setattr(packed, "_prepare", lambda spec: 0)  # it would ask a GPU
    mesh = AbstractMesh((2, 2, 2), ("data", "context", "model"), (kind,) * 3)
    inputs, _ = arrays(q_len=512, kv_heads=1, size=64, dtype=jnp.bfloat16)
    if backend == "flash":
        inputs["sinks"] = normal(4)

    def attend(x):
        options = {"spec": P("data", "context", "model"), "backend": backend}
        out = levattn.attention(**x, causal=True, segment_ids=documents(4, 512), **options)
        return out.astype(jnp.float32).sum()

    with jax.sharding.use_abstract_mesh(mesh):
        program = str(jax.make_jaxpr(jax.grad(attend))(inputs))
    assert "bf16[2,512,1,64]" in program


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}])
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_the_callers_shard_map(devices, manual, check_vma):
    mesh = make_mesh(devices, data=2, model=2)
    inputs, d_out = arrays()
    inputs["sinks"] = normal(4)
    heads = "model" if "model" in manual else None
    spec = P("data", None, heads)
    attend = jax.shard_map(
        lambda x: levattn.attention(**x, causal=True),
        in_specs=({"q": spec, "k": spec, "v": spec, "sinks": P(heads)},),
        out_specs=spec,
        axis_names=manual,
        check_vma=check_vma,
    )
    with jax.set_mesh(mesh):
        results = with_gradients(attend)(inputs, d_out)
    assert_exact(results, d_out, **inputs, causal=True)
    assert [(d.problem.batch, d.problem.heads) for d in decision_log.decisions()] == [(2, 2)]


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("others", [P(), P(None, None, "model")], ids=["whole", "split-heads"])
@pytest.mark.parametrize("model", [1, 2])
def test_vmap_over_a_dimension_that_an_explicit_axis_splits(devices, others, model):
    inputs, d_out = arrays()
    mesh = make_mesh(devices, EXPLICIT, data=2, model=model)
    placed = jax.tree.map(
        lambda x: jax.device_put(x[:, None], NamedSharding(mesh, P("data", *others))),
        (inputs, d_out),
    )
    with jax.set_mesh(mesh):
        step = with_gradients(jax.vmap(lambda x: levattn.attention(**x, causal=True)))
        compiled = step.lower(*placed).compile()
        results = jax.device_get(compiled(*placed))
    assert_exact(jax.tree.map(lambda x: x[:, 0], results), d_out, **inputs, causal=True)
    assert set(collectives(compiled)) <= (set() if "model" in others else {"all-reduce"})


@pytest.mark.usefixtures("each_backend")
def test_traced_ranges_that_are_split_unlike_each_other(devices):
    inputs, d_out = arrays()
    mesh, spec = make_mesh(devices, EXPLICIT, data=2, context=2), P("data", "context")
    ranges = anywhere(4, 32, keys=32)
    with jax.set_mesh(mesh):
        placed = jax.device_put(ranges, (P("data"), spec))
        attend = lambda x: levattn.attention(**x, key_ranges=placed)  # noqa: E731
        results = with_gradients(attend)(*jax.device_put((inputs, d_out), spec))
    assert_exact(results, d_out, **inputs, key_ranges=ranges)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_sharded_arrays_need_no_mesh_in_context(devices, transform):
    inputs, d_out = arrays()
    placement = NamedSharding(make_mesh(devices, data=2, model=2), P("data", None, "model"))
    out = transform(lambda x: levattn.attention(**x))(jax.device_put(inputs, placement))
    np.testing.assert_allclose(out, oracle.evaluate(d_out, **inputs)["out"], atol=1e-5)
    assert out.sharding.is_equivalent_to(placement, 4)
    assert [(d.problem.batch, d.problem.heads) for d in decision_log.decisions()] == [(2, 2)]


def test_one_device_traces_the_same_program_as_no_mesh():
    inputs, _ = arrays()

    def program():
        jaxpr = jax.make_jaxpr(lambda x: levattn.attention(**x, causal=True))(inputs)
        return [equation.primitive.name for equation in jaxpr.eqns]

    with jax.set_mesh(make_mesh(jax.devices(), data=1, model=1)):
        on_mesh = program()
    assert on_mesh == program()


@pytest.mark.parametrize(
    ("spec", "message"),
    [(P("batch"), "'batch', but the mesh has"), (P(None, None, None, "data"), "only q's batch")],
)
def test_a_bad_spec_is_named(devices, spec, message):
    with jax.set_mesh(make_mesh(devices, data=4)), pytest.raises(ValueError, match=message):
        levattn.attention(**arrays()[0], spec=spec)


@pytest.mark.parametrize(
    ("axes", "shape", "spec", "reason"),
    [
        ({"data": 4}, (6, 8, 4), None, "'data' of 4 does not divide the batch, 6"),
        ({"model": 4}, (4, 8, 6), None, "'model' of 4 does not divide the heads, 6"),
        ({"tp": 2, "seq": 2}, (1, 8, 4), None, "'seq' of 2 does not divide the batch, 1"),
        ({"tp": 4}, (4, 8, 4), jax.P(), "'tp' of 4 splits none of q's axes"),
        ({"tp": 2, "seq": 2}, (1, 8, 4), jax.P(None, "seq", "tp"), None),
    ],
)
def test_repeated_work_is_a_warning_with_the_fix(devices, caplog, axes, shape, spec, reason):
    q = jax.ShapeDtypeStruct((*shape, 8), "float32")
    with jax.set_mesh(make_mesh(devices, **axes)):
        jax.eval_shape(lambda q: levattn.attention(q, q, q, spec=spec), q)
    (record,) = [record for record in caplog.records if record.name == "levattn"]
    assert record.levelname == ("WARNING" if reason else "INFO")
    if reason:
        assert "4 devices repeat the same work" in record.message
        assert reason in record.message and "`spec`" in record.message

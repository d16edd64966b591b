"""`levattn.attention` on meshes: one device's results, local shapes, and no needless traffic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import levattn
from levattn import decision_log, sharding
from levattn.backends import checkpoint_names
from levattn.backends.runner import Runner
from levattn.machines import detection
from levattn.problem import arguments, oracle
from levattn.request import AttentionBackend
from levattn.selection import dispatch
from levattn.sharding import cutting
from levattn.sharding.local import run_of, starting_at
from support.cases import anywhere, by_name, prefix_lm
from support.hardware import skip_unless_hardware_runs
from support.meshes import collectives, make_mesh

pytestmark = pytest.mark.usefixtures("quick_compiles")

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


@pytest.fixture(params=["flash", "reference"])
def each_backend(request):
    levattn.enable(request.param)


def arrays(batch=4, q_len=32, kv_len=None, heads=4, kv_heads=2, size=8, dtype=np.float32):
    """A call's q, k and v, and a cotangent."""
    rng = np.random.default_rng(0)
    q_shape, kv_shape = (batch, q_len, heads, size), (batch, kv_len or q_len, kv_heads, size)
    q, k, v, d_out = (
        rng.normal(size=shape).astype(dtype) for shape in (q_shape, kv_shape, kv_shape, q_shape)
    )
    return {"q": q, "k": k, "v": v}, d_out


def documents(batch, length, share=0.15):
    return np.cumsum(np.random.default_rng(1).random((batch, length)) < share, 1, dtype=np.int32)


def normal(*shape):
    return np.random.default_rng(2).normal(size=shape).astype(np.float32)


def with_gradients(attend):
    def step(inputs, d_out):
        out, pull_back = jax.vjp(attend, inputs)
        return by_name(out) | pull_back(d_out)[0]

    return jax.jit(step)


def assert_exact(results, d_out, **call):
    deviations = oracle.compare(results, d_out, **call)
    assert all(each.ok for each in deviations.values()), {n: str(d) for n, d in deviations.items()}


def run_on(mesh, spec, kv_spec, inputs, d_out, *, tell=True, **options):
    """Checks the call against the oracle. Returns the local problem and the collectives."""
    specs = {"q": spec, "k": kv_spec, "v": kv_spec, "sinks": P(*spec[2:])}
    placed = {
        n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in inputs.items()
    }
    if options.get("return_lse"):
        d_out = d_out, normal(*d_out.shape[:3])
    cotangent = jax.device_put(d_out, NamedSharding(mesh, spec))
    told = spec if tell and mesh.auto_axes else None
    step = with_gradients(lambda x: levattn.attention(**x, **options, spec=told))
    with jax.set_mesh(mesh):
        compiled = step.lower(placed, cotangent).compile()
        results = compiled(placed, cotangent)
    assert_exact(results, d_out, **inputs, **options)
    assert results["out"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 4)
    (decision,) = decision_log.decisions()
    return decision.problem, collectives(compiled)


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


CONTEXT_CASES = {
    "causal packed dropout": (
        {},
        {"causal": True, "segment_ids": documents(2, 32), "dropout_rate": 0.3},
        4,
    ),
    "window": ({}, {"window": 5}, 8),
    "bidirectional": ({}, {"bidirectional_window": 6}, 8),
    "offset, odd keys": ({"kv_len": 37}, {"causal": True, "causal_offset": np.array([5, -3])}, 4),
    "odd share": ({"q_len": 28}, {"causal": True}, 7),
    "mask and bias": ({}, {"causal": True, "mask": normal(2, 1, 32, 32) > -1}, 4),
    "prefix, lse": ({}, {"key_ranges": prefix_lm(32, 20, 3), "return_lse": True}, 4),
    "any ranges": ({}, {"key_ranges": anywhere(2, 32, keys=32)}, 4),
    "alibi": ({}, {"causal": True, "causal_offset": np.array([5, -3])}, 4),
}


@pytest.mark.usefixtures("each_backend")
@pytest.mark.parametrize("name", CONTEXT_CASES)
def test_context_parallel_over_four(devices, name):
    sizes, options, local_length = CONTEXT_CASES[name]
    inputs, d_out = arrays(batch=2, **sizes)
    if "mask" in options:
        inputs["bias"] = normal(1, 4, 32, 32)
    if name == "alibi":
        inputs["alibi_slopes"] = normal(4) / 4
    if "dropout_rate" in options:
        options = options | {"dropout_key": jax.random.key(0)}
    spec = P(None, "context")
    kv_spec = P() if "kv_len" in sizes else spec
    local, _ = run_on(make_mesh(devices, context=4), spec, kv_spec, inputs, d_out, **options)
    assert (local.q_len, local.kv_len) == (local_length, inputs["k"].shape[1])


@pytest.mark.parametrize(("kv_spec", "gathers"), [(P(None, "context", "model"), 2), (P(), 0)])
def test_context_parallel_gathers_only_split_keys_and_values(devices, kv_spec, gathers):
    mesh = make_mesh(devices, EXPLICIT, context=2, model=2)
    spec, kv_spec = P(None, "context", "model"), kv_spec or P(None, None, "model")
    local, traffic = run_on(mesh, spec, kv_spec, *arrays(), causal=True)
    assert (local.q_len, local.heads) == (8, 2)
    assert traffic["all-gather"] == gathers


def cut_by_context(shards, inputs, **options):
    """Each shard's calls, with the first position of each, as `shard_map`'s body makes them."""
    problem, operands = arguments.normalise(**inputs, **options)
    mesh = AbstractMesh((shards,), ("context",))
    cut = cutting.over(problem, mesh, positions=["context"])
    length = cut.local.q_len
    starts = [
        [run_of(cut, shard, piece) * length for piece in range(cut.pieces)]
        for shard in range(shards)
    ]
    return cut, operands, starts


@pytest.mark.parametrize("shards", [2, 3, 4, 8])
@pytest.mark.parametrize("options", [{"causal": True}, {"window": 96}], ids=str)
def test_work_is_balanced_within_a_tenth(shards, options):
    inputs, _ = arrays(batch=1, q_len=768, heads=1, kv_heads=1)
    cut, _, starts = cut_by_context(shards, inputs, **options)
    by_query = oracle.visible(np.arange(768), 768, **options)[0, 0].sum(-1)
    work = [sum(by_query[s : s + cut.local.q_len].sum() for s in own) for own in starts]
    assert sum(work) == by_query.sum()
    assert max(work) <= 1.1 * np.mean(work)


@pytest.mark.parametrize("backend", ["flash", "cudnn"])
@pytest.mark.parametrize("window", [None, 100])
def test_every_shards_call_on_one_device(backend, window):
    """What four context shards would ask of a backend, under a `shard_map` of one device."""
    skip_unless_hardware_runs(backend)
    inputs, d_out = arrays(batch=2, q_len=512, size=64, dtype=jnp.bfloat16)
    options = {"causal": True, "window": window, "segment_ids": documents(2, 512, 0.005)}
    if backend != "cudnn":
        options |= {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}
    cut, operands, starts = cut_by_context(4, inputs, **options)
    chosen = dispatch.decide(cut.local, detection.current(), backend)
    mesh = make_mesh(jax.devices(), data=1, model=1)
    alone = cutting.over(cut.local, mesh, batch=["data"], heads=["model"])

    def attend(x):
        def serve(start):
            def rows(whole):
                return jax.lax.dynamic_slice_in_dim(whole, start, cut.local.q_len, axis=1)

            whole = operands._replace(**x)
            call = whole._replace(
                **{n: rows(getattr(whole, n)) for n in ("q", "q_ids", "span_begins", "span_ends")}
            )
            return sharding.run(chosen, alone, starting_at(start, call)).out

        return jnp.concatenate([serve(start) for start in np.sort(starts, axis=None)], axis=1)

    assert_exact(with_gradients(attend)(inputs, d_out), d_out, **inputs, **options)


@pytest.mark.parametrize("backend", [AttentionBackend.FLASH, AttentionBackend.CUDNN])
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_fused_backends_trace_with_local_shapes(backend, kind):
    mesh = AbstractMesh((2, 2, 2), ("data", "context", "model"), (kind,) * 3)
    inputs, _ = arrays(q_len=512, kv_heads=1, size=64, dtype=jnp.bfloat16)
    if backend == "flash":
        inputs["sinks"] = normal(4)

    def attend(x):
        problem, operands = arguments.normalise(**x, causal=True, segment_ids=documents(4, 512))
        cut = sharding.cut_for(problem, operands, P("data", "context", "model"))
        return (
            sharding.run(Runner(backend, detection.current()), cut, operands)
            .out.astype(jnp.float32)
            .sum()
        )

    with jax.sharding.use_abstract_mesh(mesh):
        program = str(jax.make_jaxpr(jax.grad(attend))(inputs))
    assert "bf16[2,128,2,64]" in program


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
def test_vmap_over_a_dimension_that_an_explicit_axis_splits(devices, others):
    inputs, d_out = arrays()
    mesh = make_mesh(devices, EXPLICIT, data=2, model=2)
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

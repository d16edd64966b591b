"""Context parallelism: one device's results, in less memory, with equal work."""

import functools
import os
import re
import subprocess
import sys
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import levattn
from levattn import decision_log
from levattn.backends.runner import Runner
from levattn.machines import detection
from levattn.problem import arguments, oracle
from levattn.request import ContextStrategy
from levattn.sharding import context
from levattn.sharding.context import gather, strategy
from levattn.sharding.context.rounds import InRounds
from support.cases import anywhere, prefix_lm, problem_of
from support.choices import select
from support.hardware import skip_unless_hardware_runs
from support.meshes import (
    arrays,
    assert_exact,
    documents,
    lower_row,
    make_mesh,
    normal,
    run_on,
    with_gradients,
)

SPEC = P(None, "context")
OFFSETS = np.array([5, -3])
DROPOUT = {"dropout_rate": 0.3, "dropout_key": np.array([0, 7], np.uint32)}
EVERYTHING = {"segment_ids": documents(2, 32), "return_lse": True, **DROPOUT}
FLOATS = {"sinks": normal(8), "alibi_slopes": normal(8) / 4}


@pytest.fixture(autouse=True)
def small_calls_take_rounds_and_runs(request, monkeypatch):
    if "real_sizes" not in request.fixturenames:
        monkeypatch.setattr(strategy, "SMALL_ROUND", 1)
        monkeypatch.setattr(gather, "SHORTEST_RUN", 1)


@pytest.fixture
def real_sizes():
    pass


def dense(*shape):
    return {"mask": normal(*shape) > -1}, {"bias": normal(*shape)}


CASES = {  # the strategy, the sizes, the options, and more arrays to differentiate
    "heads, everything": ("heads", {}, {"causal": True, **EVERYTHING}, FLOATS),
    "heads, own key heads": (
        "heads",
        {"kv_heads": 8},
        {"key_ranges": anywhere(2, 32, keys=32)},
        {},
    ),
    "heads, rounds within a group": (
        "heads",
        {"heads": 16, "kv_heads": 4},
        {"window": 20, **EVERYTHING},
        {},
    ),
    "gather, one key head": ("gather", {"kv_heads": 1}, {"causal": True}, dense(1, 8, 32, 32)[1]),
    "heads, odd keys": ("heads", {"kv_len": 37}, {"causal": True, "causal_offset": OFFSETS}, {}),
    "heads, dense": ("heads", {}, *dense(1, 8, 32, 32)),
    "heads, dense for all heads": ("heads", {}, *dense(2, 1, 32, 32)),
    "gather, everything": ("gather", {}, {"causal": True, **EVERYTHING}, FLOATS),
    "gather, packed": ("gather", {}, {"causal": True, "segment_ids": documents(2, 32)}, {}),
    "gather, no mask": ("gather", {}, DROPOUT, {}),
    "gather, odd keys": ("gather", {"kv_len": 37}, {"causal": True, "causal_offset": OFFSETS}, {}),
    "gather, odd share": ("gather", {"q_len": 28}, {"window": 9}, {}),
    "gather, prefix": ("gather", {}, {"key_ranges": prefix_lm(32, 20, 3), "return_lse": True}, {}),
    "gather, dense": ("gather", {}, {"mask": normal(2, 1, 32, 32) > -1}, dense(1, 8, 32, 32)[1]),
    "gather, padding bias": ("gather", {}, *dense(2, 1, 1, 32)),
    "halo, everything": ("halo", {}, {"window": 5, **EVERYTHING}, FLOATS),
    "halo, wider than a shard": (
        "halo",
        {},
        {"window": 19, "key_ranges": anywhere(2, 32, keys=32)},
        {},
    ),
    "halo, wider than the row": ("halo", {}, {"bidirectional_window": 99}, {}),
    "gather, a window that an offset moves": (
        "gather",
        {},
        {"bidirectional_window": 11, "causal": True, "causal_offset": OFFSETS},
        FLOATS,
    ),
    "halo, dense": (
        "halo",
        {},
        {"bidirectional_window": 3} | dense(2, 1, 32, 32)[0],
        dense(1, 8, 1, 32)[1],
    ),
}


@pytest.mark.parametrize("backend", ["flash", "reference"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled
def test_four_shards_equal_the_oracle(devices, name, backend):
    chosen, sizes, options, floats = CASES[name]
    levattn.enable(backend, context_strategy=chosen)
    inputs, d_out = arrays(**{"batch": 2, "heads": 8} | sizes)
    kv_spec = P() if "kv_len" in sizes else SPEC
    run_on(make_mesh(devices, context=4), SPEC, kv_spec, inputs | floats, d_out, **options)
    assert f"4 context shards use the strategy {chosen}" in str(decision_log.decisions()[0])


def run_beside_tensor_parallelism(devices, chosen):
    levattn.enable(context_strategy=chosen)
    mesh = make_mesh(devices, AxisType.Explicit, context=2, model=2)
    spec = P(None, "context", "model")
    return run_on(mesh, spec, spec, *arrays(heads=8, kv_heads=4), window=7)


@pytest.mark.parametrize("chosen", ["heads", "gather", "halo"])
def test_beside_tensor_parallelism_on_explicit_axes(devices, chosen):
    local, _ = run_beside_tensor_parallelism(devices, chosen)
    assert local.heads <= 4


TRAFFIC = {
    # q, k, v and out, then out, d_out and three gradients. The spans' two ends are gathered.
    "heads": {"all-to-all": 9, "all-gather": 2},
    # q, the spans' ends and out, then out, d_out and dq. k and v come whole; dk and dv are summed.
    "gather": {"all-to-all": 7, "all-gather": 2, "reduce-scatter": 2},
    # The halos of k and v, and their gradients.
    "halo": {"collective-permute": 4},
}


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize("chosen", TRAFFIC)
def test_a_single_round_sends_only_what_it_needs(devices, chosen):
    _, traffic = run_beside_tensor_parallelism(devices, chosen)
    assert traffic == TRAFFIC[chosen]


@pytest.mark.usefixtures("real_sizes")
def test_backward_sends_one_number_for_each_row_of_a_16_bit_output(devices):
    floats, d_out = arrays(batch=1, dtype=jnp.bfloat16, kv_heads=4)
    attend = functools.partial(levattn.attention, backend="flash", context_strategy="heads")
    with jax.set_mesh(make_mesh(devices, context=4)):
        pull_back = jax.jit(lambda x: jax.vjp(lambda x: attend(**x), x)[1])(floats)
        program = str(jax.make_jaxpr(pull_back)(d_out))
    sent = Counter(re.findall(r":(\w+)\[[\d,]*\]\S* = all_to_all", program))
    assert sent == {"bf16": 7, "f32": 1}  # q, k, v, d_out and three gradients; then d_out . out


@functools.cache
def second_derivative(chosen=None):
    def loss(x):
        attend = lambda x: levattn.attention(**x, window=3, context_strategy=chosen, **DROPOUT)  # noqa: E731
        return (jax.vmap(attend)(jax.tree.map(lambda x: x[:, None], x)) ** 2).sum()

    bend = jax.jit(lambda x: jax.jvp(jax.grad(loss), (x,), (x,)))
    return jax.device_get(bend(arrays(batch=2, q_len=8)[0]))


@pytest.mark.parametrize("chosen", ["heads", "gather", "halo"])
@pytest.mark.sampled
def test_under_vmap_with_a_second_derivative(devices, chosen):
    with jax.set_mesh(make_mesh(devices, context=4)):
        found = second_derivative(chosen)
    jax.tree.map(lambda *x: np.testing.assert_allclose(*x, atol=2e-4), found, second_derivative())


@pytest.mark.parametrize("chosen", ["gather", "halo"])
def test_a_length_that_two_axes_split_against_the_meshs_order(devices, chosen):
    levattn.enable(context_strategy=chosen)
    spec = P(None, ("inner", "outer"))
    run_on(make_mesh(devices, outer=2, inner=2), spec, spec, *arrays(q_len=24), window=9)


def test_under_a_vmap_that_an_explicit_axis_splits(devices):
    inputs, d_out = arrays()
    attend = jax.vmap(lambda x: levattn.attention(**x, causal=True, context_strategy="gather"))
    with jax.set_mesh(make_mesh(devices, AxisType.Explicit, data=2, context=2)):
        rows = jax.tree.map(lambda x: x[:, None], (inputs, d_out))
        found = with_gradients(attend)(*jax.device_put(rows, P("data", None, "context")))
    assert_exact({n: np.asarray(x)[:, 0] for n, x in found.items()}, d_out, **inputs, causal=True)


def test_every_process_traces_the_same_program():
    program = """
import jax, levattn
q, bias = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((1, 8, 4, 8), (8, 8)))
floats = {"q": q, "k": q, "v": q, "bias": bias}
with jax.set_mesh(jax.make_mesh((2,), ("context",), (jax.sharding.AxisType.Auto,))):
    loss = lambda x: levattn.attention(**x, causal=True, backend="reference").sum()
    print(jax.jit(jax.grad(loss)).lower(floats).as_text())
"""
    cpu = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=cpu | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


def test_keys_that_every_shard_has_are_not_sent(devices):
    mesh = make_mesh(devices, AxisType.Explicit, context=4)
    _, traffic = run_on(mesh, SPEC, P(), *arrays())
    assert set(traffic) == {"all-reduce"}  # of their gradients


def choose(shards, length=4096, heads=32, kv_heads=8, asked="auto", whole_keys=False, **options):
    q, k = (jax.ShapeDtypeStruct((1, length, n, 128), jnp.bfloat16) for n in (heads, kv_heads))
    problem = problem_of({"q": q, "k": k, "v": k, **options})
    return context.choose(problem, ("context",), shards, not whole_keys, ContextStrategy(asked))


@pytest.mark.parametrize(
    ("call", "name", "reason"),
    [
        ({"causal": True}, "heads", "they divide the 32 heads"),
        ({"heads": 28, "kv_heads": 4}, "gather", "8 shards do not divide the 28 heads"),
        ({"window": 512}, "halo", "reaches only 511 keys"),
        ({"bidirectional_window": 64}, "halo", "reaches only 128 keys"),
        ({"window": 2048}, "heads", "same work"),
        ({"window": 512, "segment_ids": documents(1, 4096)}, "heads", "same work"),
        ({"bias": normal(1, 1, 1, 4096)}, "gather", "stay split"),
        ({"whole_keys": True, "window": 8}, "gather", "has the keys already"),
        ({"window": 8, "asked": "heads"}, "heads", "it was asked for"),
    ],
)
def test_the_choice_and_its_reason(call, name, reason):
    chosen, why = choose(8, **call)
    assert chosen.name == name and reason in why


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"asked": "heads", "heads": 12, "kv_heads": 4}, "8 shards do not divide the 12 heads"),
        ({"asked": "halo", "causal": True}, "no window.*Fix: set the context strategy to auto"),
    ],
)
def test_a_strategy_that_cannot_serve_is_an_error(call, message):
    with pytest.raises(ValueError, match=message):
        choose(8, **call)


def test_an_unknown_strategy_is_an_error_on_one_device_too():
    with pytest.raises(ValueError, match=r"'ring'\. Valid names: auto, heads, gather, halo"):
        levattn.attention(**arrays()[0], context_strategy="ring")


def served_queries(chosen):
    """[shards, queries]: their positions. A vmap stands in for any number of devices."""
    own = np.arange(chosen.row.q_len, dtype=np.int32).reshape(chosen.shards, 1, -1)
    send = jax.vmap(lambda x: jnp.concatenate(chosen.send("q_ids", x), 1)[0], axis_name="context")
    return np.asarray(jax.jit(send)(own))


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize(
    ("shards", "length"), [(2, 768), (3, 3072), (4, 1024), (8, 8192), (64, 65536)]
)
def test_causal_work_is_equal(shards, length):
    chosen, _ = choose(shards, length, asked="gather", causal=True)
    served = served_queries(chosen)
    np.testing.assert_array_equal(np.sort(served, axis=None), np.arange(length))
    assert (np.diff(served) > 0).all()  # the kernels are fastest when the spans rise
    assert (served + 1).sum(1).max() <= 1.001 * (served + 1).sum(1).mean()


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize("shards", [2, 3, 4, 8])
def test_work_under_a_window_is_balanced_within_a_tenth(shards):
    chosen, _ = choose(shards, 768, 1, 1, window=96)
    by_query = oracle.visible(np.arange(768), 768, window=96)[0, 0].sum(-1)
    work = by_query[served_queries(chosen)].sum(1)
    assert work.sum() == by_query.sum()
    assert work.max() <= 1.1 * work.mean()


@pytest.mark.usefixtures("real_sizes")
def test_packed_rows_are_balanced_where_the_shards_do_not_divide_the_heads():
    chosen, _ = choose(8, 65536, 20, 5, causal=True, segment_ids=documents(1, 65536))
    served, ratios = served_queries(chosen), []
    for seed in range(200):
        sizes = np.random.default_rng(seed).lognormal(np.log(600), 1.5, 999).astype(int) + 1
        keys_seen = np.concatenate([np.arange(1, n + 1) for n in sizes[:200]])[:65536]
        work = keys_seen[served].sum(1)
        ratios.append(work.max() / work.mean())
    assert np.median(ratios) <= 1.1 and max(ratios) <= 1.3


@pytest.mark.usefixtures("real_sizes")
@pytest.mark.parametrize(
    ("shape", "shards", "most"), [((65536, 32, 8), 2, 0.70), ((131072, 20, 5), 4, 0.45)]
)
@pytest.mark.thorough
def test_shards_save_memory(devices, shape, shards, most):
    def memory(shards, **options):
        mesh = make_mesh(devices, context=shards)
        sizes = lower_row(mesh, *shape, causal=True, **options).compile().memory_analysis()
        return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes

    alone = memory(1)
    assert memory(shards) <= most * alone
    assert memory(shards, context_strategy="gather") <= most * alone


@pytest.mark.usefixtures("real_sizes")
def test_a_window_moves_only_its_halo(devices):
    text = lower_row(make_mesh(devices, context=4), 262144, 32, 8, window=512).compile().as_text()
    sent = re.findall(
        r"= \(?\w+\[([\d,]*)\].* (all-[\w-]+|collective-permute|reduce-scatter)\(", text
    )
    assert set(sent) == {("1,511,8,128", "collective-permute"), ("1,511", "collective-permute")}


@pytest.fixture
def on_one_device(monkeypatch):
    """Gives the output and gradients of eight shards, with a vmap in place of the mesh."""

    def permute(x, axes, moves):  # vmap's own needs a source for every shard
        matrix = np.zeros((8, 8), bool)
        matrix[tuple(zip(*moves, strict=True))] = True
        takes = jnp.asarray(matrix)[:, jax.lax.axis_index(axes)].reshape(8, *[1] * x.ndim)
        return jnp.where(takes, jax.lax.all_gather(x, axes), 0).sum(0, dtype=x.dtype)

    def run(backend, name, inputs, d_out, **options):
        problem, whole = arguments.normalise(**inputs, **options)
        chosen, _ = context.choose(problem, ("context",), 8, True, ContextStrategy(name))
        here = detection.current()
        runner = Runner(select(chosen.call, here, backend).implementation, here)

        def serve(own, d_out):
            own = own._replace(dropout_seeds=whole.dropout_seeds)  # they have no length to split

            def attend(x):
                return runner.attend(chosen.call, own._replace(**x), InRounds(chosen)).out

            return with_gradients(attend)({name: getattr(own, name) for name in "qkv"}, d_out)

        blocks = jax.tree.map(lambda x: x.reshape(len(x), 8, -1, *x.shape[2:]), (whole, d_out))
        found = jax.jit(jax.vmap(serve, 1, 1, axis_name="context"))(*blocks)
        return {name: x.reshape(len(x), -1, *x.shape[3:]) for name, x in found.items()}

    monkeypatch.setattr(jax.lax, "ppermute", permute)
    # A vmap leaves no collective in the group, and XLA for GPUs cannot compile such a one.
    monkeypatch.setattr(
        strategy.Strategy, "swap_together", lambda own, x: jax.tree.map(own.swap, x)
    )
    return run


@pytest.mark.parametrize("backend", ["flash", "cudnn"])
@pytest.mark.parametrize("chosen", ["heads", "gather", "halo"])
@pytest.mark.sampled
def test_every_shards_call_on_one_device(on_one_device, backend, chosen):
    """It needs no mesh, so it runs on one GPU too."""
    skip_unless_hardware_runs(backend)
    inputs, d_out = arrays(batch=1, q_len=1024, heads=8, size=64, dtype=jnp.bfloat16)
    options = {"window": 300, "segment_ids": documents(1, 1024, 0.003)}
    if backend != "cudnn":
        options |= DROPOUT
    assert_exact(
        on_one_device(backend, chosen, inputs, d_out, **options), d_out, **inputs, **options
    )


@pytest.mark.parametrize("backend", ["flash", "reference"])
@pytest.mark.parametrize("chosen", ["heads", "gather"])
@pytest.mark.sampled
def test_eight_shards_are_as_accurate_as_one_device(on_one_device, backend, chosen):
    inputs, d_out = arrays(batch=1, q_len=512, heads=8, size=64, dtype=jnp.bfloat16)
    exact = oracle.evaluate(d_out, **inputs, causal=True)
    alone = with_gradients(lambda x: levattn.attention(**x, causal=True, backend=backend))
    results = on_one_device(backend, chosen, inputs, d_out, causal=True), alone(inputs, d_out)
    for name, expected in exact.items():
        sharded, one = (np.linalg.norm(np.float32(x[name]) - expected) for x in results)
        assert sharded <= 1.2 * one, (name, sharded / one)

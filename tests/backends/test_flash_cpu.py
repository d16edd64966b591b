"""What the conformance suite cannot see of the CPU kernel: its builds, threads and handlers."""

import functools
import hashlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import levattn
from levattn.machines import detection, native
from support import effort
from support.cases import (
    NAMES,
    assert_matches,
    both_passes,
    case,
    checker,
    checker_of,
    coins,
    documents,
    drawn,
    normal,
    passes_of,
    random_case,
    runs,
)

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu" or detection.current().idle_gpu is not None,
    reason="needs a machine with no accelerator",
)

flash = functools.partial(levattn.attention, backend="flash")


@pytest.fixture
def every_build():
    """Calls a function once on each instruction set that this processor runs."""
    module = native.module()

    def results(function, *arguments):
        for name in module.cpu_instruction_sets():
            module.use_cpu_instruction_set(name)
            print("on", name)  # for the report of a failure
            yield jax.device_get(function(*arguments))

    yield results
    module.use_cpu_instruction_set(os.environ.get("LEVATTN_CPU_KERNEL", ""))


def assert_every_build_matches(every_build, call, d_out):
    check = checker(call, d_out)
    for got in every_build(both_passes("flash", call), call, d_out):
        check(got)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled
def test_every_build_conforms(every_build, name):
    for got in every_build(passes_of("flash", name), *drawn(name)):
        checker_of(name)(got)


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=effort.examples(60),
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(seed=st.integers(0, 2**20))
def test_any_options_together_match_the_oracle(every_build, seed):
    assert_every_build_matches(every_build, *random_case(seed).draw(seed))


@pytest.mark.parametrize("shape", [*itertools.product((1, 2), (1, 6), (1, 150), (1, 70))], ids=str)
def test_a_bias_and_a_mask_broadcast_along_any_axes(shape):
    """Three heads to a key head, so that blocks end in the middle of a query. The cap gives even a
    bias that is equal for all keys a gradient."""
    sizes = {"length": 150, "kv_length": 70, "heads": 6, "size": 8, "dtype": "float32"}
    mask = coins(*shape) | (np.prod(shape) < 10)
    call, d_out = case(**sizes, causal=False, soft_cap=2.0, bias=normal(*shape), mask=mask).draw()
    assert_matches(both_passes("flash", call)(call, d_out), call, d_out)


@pytest.mark.parametrize("bias_batch", [1, 2, 4])
def test_a_bias_under_vmap(bias_batch):
    """Shared by all examples, by those of one vmap index, and by none."""
    call, d_out = case(batch=4, length=40, dtype="float32", bias=normal(4, 4, 40, 40)).draw()
    call["bias"] = np.repeat(call["bias"][:bias_batch], 4 // bias_batch, axis=0)

    def attend(q, k, v, bias):
        q, k, v = (x.reshape(2, 2, *x.shape[1:]) for x in (q, k, v))
        axis = None if bias_batch == 1 else 0
        bias = bias if axis is None else bias.reshape(2, -1, *bias.shape[1:])
        one = lambda q, k, v, bias: flash(q, k, v, causal=True, bias=bias)  # noqa: E731
        return jnp.concatenate(jax.vmap(one, (0, 0, 0, axis))(q, k, v, bias))

    whole = both_passes("flash", call)(call, d_out)
    assert_matches(whole, call, d_out)
    out, pull_back = jax.vjp(attend, *(call[n] for n in "qkv"), call["bias"][:: 4 // bias_batch])
    summed = whole["bias"].reshape(bias_batch, -1, 4, 40, 40).sum(1)
    np.testing.assert_allclose(out, whole["out"], atol=1e-5)
    np.testing.assert_allclose(pull_back(d_out)[3], summed, atol=1e-5)


def test_a_constant_bias_costs_no_gradient_pass():
    q, bias = normal(1, 8, 1, 8), normal(8, 8)

    def targets(argnums):
        gradient = jax.grad(lambda q, bias: flash(q, q, q, bias=bias).sum(), argnums)
        return jax.jit(gradient).lower(q, bias).compile().as_text()

    assert 'target="levattn_cpu_score_sums"' in targets(1)
    assert 'target="levattn_cpu_score_sums"' not in targets(0)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_bias_may_serve_as_a_mask(every_build, hidden):
    bias = np.where(coins(200, 200) | np.eye(200, dtype=bool), 0, hidden).astype(np.float32)
    assert_every_build_matches(every_build, *case(dtype="float32", size=16, bias=bias).draw())


def test_a_large_cap_keeps_its_precision(every_build):
    assert_every_build_matches(every_build, *case(dtype="float32", size=16, soft_cap=1e6).draw())


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_sixteen_bit_values_are_read_and_rounded_exactly(every_build, dtype):
    """The output is the mean of two values: each with itself, and with its neighbour for a tie."""
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    size = np.abs(values.astype(np.float32))
    # At the ends of bfloat16's range, the float32 sum itself is flushed to zero or overflows.
    values = values[~((size > 0) & (size < 1e-30) | np.isfinite(size) & (size > 1e38))]
    v = np.stack([[values, values], [values, np.roll(values, 1)]])[:, :, None]
    k = np.zeros((2, 2, 1, 1), dtype)
    with np.errstate(invalid="ignore"):
        expected = v.astype(np.float32).mean(1, keepdims=True).astype(dtype)
    for out in every_build(flash, k[:, :1], k, v):
        np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


def test_a_nan_reaches_the_queries_that_see_it_and_no_others(every_build):
    call, _ = case(batch=1, dtype="float32").draw()
    call["k"][:, 100] = np.nan
    for out in every_build(lambda: flash(**call)):
        assert np.isfinite(out[:, :100]).all() and np.isnan(out[:, 100:]).all()


_FAR_KEYS = (np.arange(1000) >= 300) & (np.arange(1000) < 700)


@pytest.mark.parametrize(
    "options",
    [
        {"causal_offset": 100},
        {"window": 50},
        {"segment_ids": (runs([(2, 128)]), runs([(0, 700), (2, 300)])), "causal": False},
        {"segment_ids": (runs([(0, 128)]), _FAR_KEYS[None].astype("i4")), "causal": False},
        {"mask": ~_FAR_KEYS, "causal": False},
    ],
    ids=["causal", "window", "documents", "scattered", "mask"],
)
def test_masked_tiles_are_skipped(options):
    """A tile that was computed and then masked would spread these values, as 0 * NaN."""
    call, d_out = case(batch=1, length=128, kv_length=1000, **options).draw()
    soiled = call["v"].copy()
    soiled[:, 400:600] = np.nan
    assert_matches(both_passes("flash", call)(call | {"v": soiled}, d_out), call, d_out)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_is_linear_in_length(dtype):
    def scratch_bytes(length):
        q = jax.ShapeDtypeStruct((1, length, 4, 64), dtype)
        ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
        gradient = jax.grad(lambda q, ids: flash(q, q, q, causal=True, segment_ids=ids).sum())
        return jax.jit(gradient).lower(q, ids).compile().memory_analysis().temp_size_in_bytes

    assert 0 < scratch_bytes(20480) <= 10.1 * scratch_bytes(2048)


def in_a_child(function, **variables):
    """What a function of this file returns in a new process."""
    program = f"import json, {__name__} as m; print(json.dumps(m.{function.__name__}()))"
    child = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        | variables,
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


def thread_ticks():
    """The processor time of each of this process's threads."""
    stats = {task.name: (task / "stat").read_text() for task in Path("/proc/self/task").iterdir()}
    return {name: int(stat.rpartition(")")[2].split()[11]) for name, stat in stats.items()}


def digests_and_shares():
    """Digests of some results, and each thread's share of a backward pass on one key head."""
    one_head = {"batch": 1, "length": 1500, "heads": 3, "kv_heads": 1, "dtype": "float32"}
    digests = []
    for example in (
        case(**one_head),
        case(**one_head, window=300, segment_ids=documents(1, 1500, 200), dropout_rate=0.1),
        case(length=500, size=16, bias=normal(500, 500)),
        case(length=500, size=16, bias=normal(4, 1, 500), dtype="float32"),
    ):
        call, d_out = example.draw()
        run = both_passes("flash", call)
        for _ in range(3):
            arrays = b"".join(x.tobytes() for x in run(call, d_out).values())
            digests.append(hashlib.sha256(arrays).hexdigest())

    q = normal(1, 4096, 1, 64)
    out, pull_back = jax.vjp(lambda q: flash(q, q, q, causal=True), q)
    jax.block_until_ready(pull_back(out))
    before, spent = thread_ticks(), [0]
    while sum(spent) < 60:
        jax.block_until_ready(pull_back(out))
        spent = [ticks - before.get(name, 0) for name, ticks in thread_ticks().items()]
    return digests, sorted(ticks / sum(spent) for ticks in spent)


@functools.cache
def with_threads(count):
    return in_a_child(digests_and_shares, PJRT_NPROC=str(count))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_results_do_not_depend_on_the_thread_count():
    assert with_threads(1)[0] == with_threads(7)[0]
    assert len(set(with_threads(7)[0])) == 4, "each of the four calls repeats its bits"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.thorough
def test_backward_spreads_one_key_head_over_the_pool():
    assert sum(share > 0.05 for share in with_threads(1)[1]) <= 2
    assert sum(share > 0.05 for share in with_threads(7)[1]) >= 4


def refusal():
    try:
        jax.block_until_ready(flash(*[normal(1, 4, 1, 4)] * 3))
    except levattn.BackendUnavailableError as error:
        return str(error)


def test_an_unknown_instruction_set_names_the_valid_ones():
    message = in_a_child(refusal, LEVATTN_CPU_KERNEL="sse9", LEVATTN_SKIP_PROBE="0")
    assert "LEVATTN_CPU_KERNEL is 'sse9'" in message and "portable" in message


def test_float64_is_declined():
    with jax.enable_x64(), pytest.raises(levattn.BackendUnavailableError, match="got float64"):
        flash(*[normal(1, 4, 1, 4, dtype="float64")] * 3)


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, jnp.dtype(dtype))


_SPANS = np.tile(np.int32([0, 5]), (2, 5, 1))
_Q, _K, _LSE = zeros(2, 5, 4, 8), zeros(2, 5, 2, 8), zeros(2, 4, 5)
_IDS = dict.fromkeys(["q_ids", "kv_ids"], zeros(2, 5, dtype="int32"))
_PLAN = {"q_spans": _SPANS, "rows": zeros(2, 3, dtype="int32")}
_PLAN |= dict.fromkeys(["q_order", "kv_order"], np.tile(np.arange(5, dtype="i4"), (2, 1)))
_CALL = {
    **{"q": _Q, "k": _K, "v": _K + 1, "dropout_seeds": zeros(2, 4, 2, dtype="uint32")},
    **{"mask": ~zeros(1, 1, 5, 5, dtype="bool"), "bias": zeros(1, 1, 5, 5)},
    **{"slopes": zeros(2, 4), "diagonals": zeros(2, dtype="int32")},
    **_PLAN,
    **_IDS,
}
_SAVED = {"out": _Q, "d_out": _Q, "shifts": _LSE, "log_sums": _LSE, "d_lse": _LSE}
_HANDLERS = {
    "plan": ({"spans": _SPANS} | _IDS, _PLAN),
    "forward": (
        _CALL | {"sinks": zeros(2, 4) - np.inf},
        {"out": _Q, "lse": _LSE, "shifts": _LSE, "log_sums": _LSE},
    ),
    "backward": (_CALL | _SAVED, {"dq": _Q, "dk": _K, "dv": _K, "stats": zeros(2, 4, 2, 160)}),
    "score_sums": (_CALL | _SAVED, {"sums": _CALL["bias"]}),
}
_ATTRIBUTES = {
    **{"scale": np.float32(1), "soft_cap": np.float32(0), "dropout_gain": np.float32(1)},
    **{"dropout_threshold": np.uint32(0), "kv_len": np.int32(5), "by_distance": False},
    **{"slices": np.int32(1), "beside_traffic": False},
}


def call_handler(target, **changes):
    """A sound call but for `changes` to its operands and results. None leaves an array out."""
    native.register()
    operands, results = _HANDLERS[target]
    results = {name: changes.pop(name, x) for name, x in results.items()} | {"workspace": zeros(0)}
    operands = {name: x for name, x in (operands | changes).items() if x is not None}
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results.values()]
    names = " ".join([*operands, *results])
    call = jax.ffi.ffi_call(f"levattn_cpu_{target}", shapes)
    return jax.device_get(call(*operands.values(), arrays=names, **_ATTRIBUTES))


@pytest.mark.parametrize("target", _HANDLERS)
def test_a_handler_checks_the_size_and_type_of_every_array(target):
    call_handler(target)
    operands, results = _HANDLERS[target]
    for name, sound in (operands | results).items():
        longer = zeros(*sound.shape[:-1], sound.shape[-1] + 1, dtype=sound.dtype)
        for wrong in (longer, zeros(*sound.shape, dtype="int8")):
            with pytest.raises(jax.errors.JaxRuntimeError, match="INVALID_ARGUMENT: levattn: "):
                call_handler(target, **{name: wrong})


_HALVES = {
    name: x.astype(jnp.bfloat16)
    for name, x in (_HANDLERS["backward"][0] | _HANDLERS["backward"][1]).items()
    if x.shape in (_Q.shape, _K.shape)
}


@pytest.mark.parametrize(
    ("target", "changes", "message"),
    [
        ("forward", {"q": zeros(8)}, "q needs at least 3 axes, got 1"),
        ("forward", {"k": zeros(2, 5, 3, 8)}, "4 heads do not divide among 3 key heads"),
        ("forward", {"bias": zeros(1, 3, 5, 5)}, "axis -3 of bias must be 1 or 4, got 3"),
        ("forward", {"bias": zeros(3, 1, 5, 5)}, "bias has a batch of 3, which does not divide 2"),
        ("forward", {"kv_ids": None}, "the array kv_ids is missing"),
        ("forward", {"head_scales": zeros(2, 4)}, "this target does not take head_scales"),
        ("backward", _HALVES, "the workspace must have 1280 bytes, got 0"),
        ("misplaced", {}, "traced for the GPU.*jax.default_device"),
    ],
)
def test_a_handler_says_what_is_wrong(monkeypatch, target, changes, message):
    monkeypatch.setitem(_HANDLERS, "misplaced", _HANDLERS["forward"])
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call_handler(target, **changes)


def test_spans_past_the_keys_are_cut_to_them():
    wild = np.tile(np.int32([-(2**31), 2**31 - 1]), (2, 5, 1))
    out, lse, *_ = call_handler("forward", q_spans=wild)
    np.testing.assert_allclose(out, 1, rtol=1e-6)
    np.testing.assert_allclose(lse, np.log2(5), rtol=1e-6)

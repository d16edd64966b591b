"""The suite that every backend of `levattn.paged_attention` runs."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import levattn
from levattn import decision_log
from levattn.problem import paged_oracle
from levattn.trials.paged import tables
from support.cases import normal, quick_jit
from support.hardware import skip_unless_hardware_runs
from support.meshes import collectives, make_mesh

ON_GPU = jax.default_backend() == "gpu"
MIXED = ((1, 700), (150, 150), (0, 40), (1, 1), (5, 133), (70, 401), (1, 256), (16, 17))
"""Each sequence's queries and keys."""


@pytest.fixture(params=["flash", "reference"])
def backend(request):
    skip_unless_hardware_runs(request.param)
    return request.param


def draw(
    sequences=MIXED,
    heads=8,
    kv_heads=2,
    size=64,
    page_size=16,
    dtype="bfloat16",
    cache_dtype=None,
    spare=9,
):
    """The arrays of a call. All that is not in use holds NaN or rubbish."""
    queries, lengths = np.array(sequences).T
    capacity = (len(lengths) + 3, -(-lengths.max() // page_size) + 2)
    call = tables(queries, lengths, page_size, capacity)
    pages = int((-(-lengths // page_size)).sum()) + 1
    cache = normal(pages, page_size, 2 * kv_heads, size, dtype=cache_dtype or dtype)
    used = np.zeros((pages, page_size), bool)
    for own, length in zip(call["page_indices"], lengths, strict=False):
        used[own[np.arange(length) // page_size], np.arange(length) % page_size] = True
    cache[~used] = np.nan
    q = normal(queries.sum() + spare, heads, size, dtype=dtype, seed=2)
    q[queries.sum() :] = np.nan
    return call | {"q": q, "kv_pages": cache}


def compiled(backend, **options):
    return quick_jit(lambda call: levattn.paged_attention(**call, **options, backend=backend))


def assert_matches(out, call, **options):
    deviation = paged_oracle.compare(out, **call, **options, tf32=ON_GPU)
    assert deviation.ok, str(deviation)
    assert out.dtype == call["q"].dtype


EXTRAS = {"window": 100, "soft_cap": 3.0, "sinks": 2 * normal(8), "scale": 0.3}
CASES = {
    "mixed": ({}, {}),
    "size-128-pages-of-128": ({"size": 128, "page_size": 128}, {}),
    "size-256-pages-of-256": ({"size": 256, "page_size": 256, "heads": 4}, {}),
    "size-72-pages-of-24": ({"size": 72, "page_size": 24}, {}),
    "pages-of-1": ({"page_size": 1}, {}),
    "pages-of-7": ({"page_size": 7, "size": 128}, {}),
    "group-1": ({"heads": 3, "kv_heads": 3, "size": 128}, {}),
    "group-7": ({"heads": 14}, {}),
    "group-40": ({"heads": 40, "kv_heads": 1, "size": 16}, {}),
    "one-long": ({"sequences": [(1, 9000)], "size": 128, "spare": 0}, {}),
    "many-short": ({"sequences": [(1, n % 37 + 1) for n in range(70)]}, {}),
    "float16-extras": ({"dtype": "float16", "size": 128}, EXTRAS),
    "extras": ({}, EXTRAS),
    "window-1": ({}, {"window": 1}),
    "negative-scale": ({}, {"scale": -0.2}),
    "float32": ({"dtype": "float32", "size": 128}, {}),
    "float32-256-extras": ({"dtype": "float32", "size": 256}, EXTRAS),
    "float32-on-bfloat16": ({"dtype": "float32", "cache_dtype": "bfloat16"}, {}),
    "float32-on-float16": ({"dtype": "float32", "cache_dtype": "float16", "size": 128}, EXTRAS),
    "bfloat16-on-float32": ({"cache_dtype": "float32"}, {}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(but="flash")
def test_matches_the_oracle(backend, name):
    shape, options = CASES[name]
    call = draw(**shape)
    assert_matches(compiled(backend, **options)(call), call, **options)


@pytest.mark.parametrize("window", [None, 40])
def test_one_program_serves_any_lengths(backend, window):
    attend, random = compiled(backend, window=window), np.random.default_rng(0)
    call = {
        "q": normal(300, 6, 32, dtype="bfloat16"),
        "kv_pages": normal(480, 8, 4, 32, dtype="bfloat16"),
    }
    for count in (0, 1, 2, 3, 5, 8, 12, 12, 12):
        queries = random.choice([0, 1, 1, 1, 2, 9, 24], count)
        lengths = queries + random.integers(0, 290, count)
        call |= tables(queries, lengths, 8, (12, 40))
        assert_matches(attend(call), call, window=window)
    assert len(decision_log.decisions()) == 1


def test_pages_before_the_window_need_not_be_kept(backend):
    call = draw([(1, 700), (90, 500)])
    freed = call | {name: call[name].copy() for name in ("kv_pages", "page_indices")}
    freed["kv_pages"][call["page_indices"][:2, :20]] = np.nan
    freed["page_indices"][:2, :20] = -1
    assert_matches(compiled(backend, window=50)(freed), call, window=50)


@pytest.mark.parametrize("wild", [-(2**31), -1, 10**6, 2**31 - 1])
def test_bad_entries_spoil_only_their_own_sequence(backend, wild):
    """Under a sanitizer, this shows that no access leaves the arrays."""
    call, attend = draw(), compiled(backend)
    for name, place in (("page_indices", np.s_[[0, 5], 2]), ("kv_lens", np.s_[[0, 5]])):
        spoiled = call | {name: call[name].copy()}
        spoiled[name][place] = wild
        out = attend(spoiled)
        assert paged_oracle.compare(out, **call, only=[1, 3, 4, 6, 7]).ok, name
        assert np.isnan(np.float32(out)[[0, *range(157, 227)]]).all(), name
    for name in ("cu_q_lens", "num_seqs"):
        spoiled = call | {name: np.where(call[name] % 2, call[name], wild).astype("i4")}
        assert attend(spoiled).block_until_ready().shape == call["q"].shape


@pytest.mark.parametrize(
    ("name", "place", "value", "message", "rows"),
    [
        ("page_indices", (1, 0), 10, "page_indices[1, 0] is 10, but the cache has", [2, 3, 4]),
        ("page_indices", (0, 1), -1, "page_indices[0, 1] is -1", [0, 1]),
        ("kv_lens", 1, 2, "kv_lens[1] is 2, but a length must be at least", [2, 3, 4]),
        ("cu_q_lens", 2, 1, "cu_q_lens[1] is 2 and cu_q_lens[2] is 1", [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_bad_entry_raises_if_known_and_gives_nan_if_traced(
    backend, name, place, value, message, rows
):
    call = draw([(2, 40), (3, 40), (1, 20), (1, 9)], spare=0)
    assert len(call["kv_pages"]) == 10
    call[name][place] = value
    with pytest.raises(ValueError, match=re.escape(message)):
        levattn.paged_attention(**call, backend=backend)
    is_nan = np.isnan(np.float32(compiled(backend)(call)))
    assert np.flatnonzero(is_nan.any((1, 2))).tolist() == rows and is_nan[rows].all()


def test_repeats_give_equal_bits(backend):
    call = jax.device_put(draw([*MIXED, (1, 20000), (900, 1500)], size=128, page_size=32))
    attend = jax.jit(lambda call: levattn.paged_attention(**call, backend=backend))
    first = np.asarray(attend(call))
    for _ in range(200 if ON_GPU and backend == "flash" else 2):
        assert np.asarray(attend(call)).tobytes() == first.tobytes()


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_memory_does_not_grow_with_the_cache(backend, dtype):
    def scratch(pages):
        call = draw(dtype="float32") | {"kv_pages": jax.ShapeDtypeStruct((pages, 16, 4, 64), dtype)}
        return compiled(backend).lower(call).compile().memory_analysis().temp_size_in_bytes

    assert scratch(2**17) < scratch(2**10) + 2**20


def on_mesh(call, mesh, cache):
    specs = {"q": P(None, cache[2] if len(cache) > 2 else None), "kv_pages": cache}
    return {n: jax.device_put(x, NamedSharding(mesh, specs.get(n, P()))) for n, x in call.items()}


@pytest.mark.parametrize(
    ("kinds", "axis", "in_context"),
    [
        (AxisType.Auto, "tp", True),
        (AxisType.Auto, "tp", False),
        (AxisType.Auto, None, True),
        (AxisType.Explicit, "tp", True),
        ((AxisType.Explicit, AxisType.Auto), "tp", True),
        ((AxisType.Explicit, AxisType.Auto), "model", True),
    ],
)
@pytest.mark.sampled(but="flash")
def test_the_cache_stays_where_it_is_whatever_the_axes(backend, devices, kinds, axis, in_context):
    call, mesh = draw(), make_mesh(devices, kinds, model=2, tp=2)
    placed = on_mesh(call, mesh, P(None, None, axis))
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        program = compiled(backend, **EXTRAS).lower(placed).compile()
        out = program(placed)
    assert_matches(out, call, **EXTRAS)
    assert not collectives(program)
    assert out.sharding.shard_shape(out.shape)[1] == (4 if axis else 8)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("cache", [P(None, None, "model"), P(None, "model")])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_cache_that_would_be_gathered_is_an_error(devices, kind, cache, transform):
    call, mesh = draw(), make_mesh(devices, kind, model=2)
    placed = on_mesh(call | {"kv_pages": call["kv_pages"][:, :, :2]}, mesh, cache)
    with jax.set_mesh(mesh), pytest.raises(Exception, match=r"would gather .* 1 key heads.*Fix: "):
        transform(lambda x: levattn.paged_attention(**x))(placed)


def test_vmap_over_queries(backend):
    call = draw(MIXED[:3])
    stacked = np.stack([call["q"], -call["q"]])
    attend = jax.vmap(lambda q: levattn.paged_attention(**call | {"q": q}, backend=backend))
    for q, out in zip(stacked, quick_jit(attend)(stacked), strict=True):
        assert_matches(out, call | {"q": q})


def test_a_gradient_is_refused_with_the_way_out(backend):
    call = draw()
    loss = lambda q: levattn.paged_attention(**call | {"q": q}, backend=backend).sum()  # noqa: E731
    with pytest.raises(NotImplementedError, match=r"no derivative\. Fix: .*levattn\.attention"):
        jax.eval_shape(jax.grad(loss), call["q"])


def test_auto_probes_flash_and_cudnn_declines():
    call = draw()
    jax.eval_shape(functools.partial(levattn.paged_attention, **call))
    assert str(decision_log.decisions()[0]).startswith(
        "levattn: using flash for paged bfloat16 q[253,8,64] kv_heads=2 page_size=16 on"
    )
    with pytest.raises(
        levattn.BackendUnavailableError, match=r"cudnn: has no paged attention\. Fix"
    ):
        levattn.paged_attention(**call, backend="cudnn")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.zeros((1, 2, 8, 64))}, "q must be [tokens, heads, size] with no size of 0"),
        ({"kv_pages": np.zeros((2, 16, 3, 64))}, "a key and a value for each key head"),
        ({"kv_pages": np.zeros((2, 16, 4, 32))}, "must agree in size"),
        ({"kv_pages": jnp.zeros((2, 16, 4, 64), "int8")}, "kv_pages is int8"),
        (
            {"page_indices": np.zeros(3, int)},
            "page_indices must be [seqs, pages_per_seq], got (3,)",
        ),
        ({"cu_q_lens": np.zeros(11, int)}, "cu_q_lens must have the shape (12,)"),
        ({"kv_lens": np.zeros(11)}, "kv_lens must be an int or an int array, got float64"),
        ({"num_seqs": None}, "num_seqs must be an array, got None"),
        ({"window": 0}, "window must be an int of at least 1"),
    ],
)
def test_bad_input_names_the_value(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        levattn.paged_attention(**draw() | changes)

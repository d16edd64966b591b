"""What only large calls show of the GPU kernels: blocks that take many items, and races.

LEVATTN_GPU_KERNEL=ampere runs these, like the conformance suite, on the other kernel.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log
from levattn.backends import checkpoint_names
from levattn.backends.derivatives import Route
from levattn.backends.flash import families, plan, targets
from levattn.machines import detection
from levattn.problem import arguments, oracle
from support.cases import (
    anywhere,
    assert_matches,
    both_passes,
    case,
    documents,
    drawn,
    has_pairs,
    normal,
    patches,
    prefix_lm,
    random_case,
    split,
)

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")


_IDS = documents(3, 2100, 150)
LARGE = {
    "packed-128": case(batch=3, length=2100, heads=24, kv_heads=6, size=128, segment_ids=_IDS),
    "packed-64": case(batch=3, length=2100, heads=12, kv_heads=12, segment_ids=_IDS),
    "long-one-key-head": case(batch=1, length=6000, heads=6, kv_heads=1, size=128),
    "window-64": case(batch=3, length=2100, heads=32, kv_heads=4, window=130, segment_ids=_IDS),
    # Enough tiles for an Ampere block to take two heads: half a group, then a whole one.
    "many-heads-64": case(batch=3, length=2100, heads=96, kv_heads=24, segment_ids=_IDS),
    "many-rows-128": case(batch=64, length=150, heads=32, kv_heads=16, size=128),
    "capped-256": case(batch=3, length=2100, heads=8, size=256, soft_cap=20.0, segment_ids=_IDS),
    "paired-512": case(batch=3, length=2100, heads=8, size=512, segment_ids=_IDS),
    "paired-384": case(batch=3, length=2100, heads=8, size=384, segment_ids=_IDS),
    "latent-192": case(batch=3, length=2100, heads=5, kv_heads=5, size=192, value_size=128),
    # So long that Hopper's backward cuts the group only for the last key tiles.
    "long-window-64": case(batch=1, length=33000, heads=4, kv_heads=2, window=300),
    "sparse-mask": case(
        batch=3,
        length=2100,
        heads=16,
        size=128,
        causal=False,
        mask=patches(3, 1, 2100, 2100, size=300),
    ),
    "padding-comes-back": case(
        batch=3, length=2100, heads=16, size=128, segment_ids=np.where(_IDS % 5, _IDS, -1)
    ),
    "sparse-padding": case(
        batch=3,
        length=2100,
        heads=16,
        size=128,
        segment_ids=np.where(np.roll(_IDS, -9, 1) == _IDS, _IDS, -1),
    ),
    # Enough stats that Hopper computes them beside the backward kernel, as in the two "many" cases.
    "late-stats-128": case(batch=2, length=5000, heads=36, kv_heads=9, size=128, window=200),
    "late-stats-mask": case(
        batch=9, length=1100, heads=32, kv_heads=8, mask=patches(9, 1, 1100, 1100, size=300)
    ),
    "one-wave-128": case(batch=1, length=1100, heads=14, kv_heads=7, size=128, causal=False),
    "one-wave-64": case(batch=2, length=2900, kv_length=1400, heads=6, kv_heads=6, causal=False),
    "few-waves-unmasked": case(batch=5, length=700, heads=12, kv_heads=12, causal=False),
    "one-tile-128": case(
        batch=9, length=100, kv_length=3000, heads=8, kv_heads=8, size=128, causal=False
    ),
    "one-tile-256": case(
        batch=3, length=50, kv_length=9000, heads=5, kv_heads=5, size=256, causal=False
    ),
    "tiny-grouped": case(batch=2, length=500, heads=12, kv_heads=2, size=128),
    "long-row-of-two-ids": case(
        batch=1, length=33000, heads=2, kv_heads=1, segment_ids=documents(1, 33000, 150) % 2
    ),
    "decoding": case(batch=5, length=2, kv_length=9000, heads=32, size=128, causal=False),
    "decoding-in-clusters": case(
        batch=9, length=1, kv_length=3000, heads=24, kv_heads=6, causal=False
    ),
    "few-queries": case(batch=7, length=25, kv_length=5000, heads=16, kv_heads=8, causal=False),
    "few-keys": case(batch=3, length=5000, kv_length=27, heads=12, kv_heads=4, causal=False),
    "short-rows": case(batch=700, length=49, heads=6, size=32),
    "float32": case(
        batch=3, length=2100, heads=16, dtype="float32", precision="default", segment_ids=_IDS
    ),
}


if not has_pairs(detection.current()):
    del LARGE["paired-384"], LARGE["paired-512"]


def on_device(backend, call, **options):
    """A compiled function of (floats, other arrays, cotangent)."""
    static = split(call)[2] | options

    # Tuning the reference's float32 products would take far longer than running them.
    @jax.jit(compiler_options={"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})
    def run(floats, arrays, d_out):
        out, pull_back = jax.vjp(
            lambda floats: levattn.attention(**floats, **arrays, **static, backend=backend), floats
        )
        return {"out": out, **pull_back(d_out)[0]}

    return run


@jax.jit
def worst_row_error(got, expected):
    """For each array, the largest error of one head's row, against that row's size and the mean."""

    def error(a, b):
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        size = jnp.linalg.norm(b, axis=-1)
        return (jnp.linalg.norm(a - b, axis=-1) / (size + size.mean())).max()

    return jax.tree.map(error, got, expected)


@pytest.mark.parametrize("name", LARGE)
def test_a_large_call_matches_the_float32_reference(name):
    call, d_out = LARGE[name].draw()
    floats, arrays, _ = split(call)
    got = on_device("flash", call)(floats, arrays, d_out)
    wide = jax.tree.map(lambda x: x.astype(np.float32), (floats, d_out))
    expected = on_device("reference", call, precision="highest")(wide[0], arrays, wide[1])
    # One missing or doubled tile is an error of order 0.1 in its rows; rounding is near 2^-8.
    errors = jax.device_get(worst_row_error(got, expected))
    assert all(error < 2**-4 for error in errors.values()), errors


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", LARGE)
def test_a_thousand_repeats_on_dirty_memory_agree(name, deterministic):
    call, d_out = LARGE[name].draw()
    inputs = jax.device_put((*split(call)[:2], d_out))
    run = on_device("flash", call, deterministic=deterministic).lower(*inputs).compile()
    first = run(*inputs)
    # Blocks of the sizes that the call asks for, so the allocator hands them straight back.
    sizes = [x.nbytes for x in first.values()] + [run.memory_analysis().temp_size_in_bytes]
    soil = jax.jit(lambda: [jnp.full(size, 255, jnp.uint8) for size in sizes])

    @jax.jit
    def count_faults(faults, got, first):
        # Float sums in another order may round to the neighbouring 16-bit value.
        close = jax.tree.map(lambda error: error < 2**-7, worst_row_error(got, first))
        equal = jax.tree.map(jnp.array_equal, got, first)
        sound = equal if deterministic else close | {"out": equal["out"]}
        return faults + ~jnp.stack(list(sound.values())).all()

    faults = jnp.int32(0)
    for _ in range(1000):
        soil()
        faults = count_faults(faults, run(*inputs), first)
    assert faults == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_logits_that_keep_rising_do_not_overflow(size, dtype):
    call, d_out = case(batch=1, length=640, size=size, dtype=dtype).draw()
    call["q"][..., 0] = 8
    call["k"][..., 0] = (np.arange(640) // 100 * 4 * size**0.5)[:, None]  # steps of 32 in the logit
    assert_matches(both_passes("flash", call)(call, d_out), call, d_out)


@pytest.mark.parametrize("seed", range(40))
def test_any_options_together_match_the_oracle(seed):
    call, d_out = random_case(seed).draw(seed)
    assert_matches(both_passes("flash", call)(call, d_out), call, d_out)


_SCALES = {
    "ones": {},
    "all-tiny": dict.fromkeys(["q", "k", "v", "d_out"], 1e-12),
    "large-keys": {"q": 1e-4, "k": 1e4, "v": 1e4, "d_out": 1e-12},
    "large-queries": {"q": 1e4, "k": 1e-4, "v": 1e-12, "d_out": 1e4},
    "uneven-tokens": {"d_out": np.where(np.arange(1500) % 3, 1e-9, 1e-3)[:, None, None]},
    "uneven-documents": {"d_out": np.where(np.arange(1500) < 300, 1, 1e-6)[:, None, None]},
}


@pytest.mark.parametrize("name", _SCALES)
@pytest.mark.parametrize("size", [64, 128, 256])
def test_float32_errs_at_most_twice_as_much_as_tf32_at_any_scale(name, size):
    """Each token counts alike, so those with small gradients cannot hide behind the others."""
    ids = (np.arange(1500) >= 300).astype("i4")[None]
    shape = {"batch": 1, "length": 1500, "heads": 2, "kv_heads": 1, "size": size}
    call, d_out = case(**shape, dtype="float32", segment_ids=ids).draw()
    scaled = {
        n: (x * _SCALES[name].get(n, 1)).astype("f4")
        for n, x in {**split(call)[0], "d_out": d_out}.items()
    }
    d_out, call = scaled.pop("d_out"), call | scaled
    got = both_passes("flash", call | {"precision": "default"})(call, d_out)
    exact, plain = oracle.evaluate(d_out, **call), oracle.evaluate(d_out, tf32=True, **call)
    for array, expected in exact.items():
        sizes = np.linalg.norm(expected, axis=-1)
        counted = sizes > 1e-12 * sizes.max()  # a document's first query has no gradient

        def error(x, expected=expected, sizes=sizes, counted=counted):
            rows = np.linalg.norm(x - expected, axis=-1)[counted]
            return np.array([np.linalg.norm(rows), np.mean(rows / sizes[counted])])

        ratios = error(got[array]) / error(plain[array])
        print(array, ratios)
        assert (ratios <= 2).all(), (array, ratios)


_RANGES = {
    "rising": (prefix_lm(2500, 1500, 7), False),
    "empty-ends": ((np.arange(2500) - 1100, np.arange(2500) - 200), False),
    "a-hole": ((None, np.where(np.arange(2500) == 1030, 0, 3000)), True),
    "anywhere": (anywhere(2, 2500, keys=1300), True),
}


@pytest.mark.parametrize("name", _RANGES)
def test_the_plan_transposes_the_spans(name):
    ranges, loose = _RANGES[name]
    q, k = (np.zeros((2, length, 1, 8), jnp.bfloat16) for length in (2500, 1300))
    made = plan.make(families.AMPERE, *arguments.normalise(q, k, k, key_ranges=ranges))
    visible = oracle.visible(np.arange(2500), 1300, key_ranges=ranges)[:, 0]
    begins, ends = np.moveaxis(np.asarray(made["kv_spans"]), -1, 0)[:, :, None]
    covered = (begins <= np.arange(2500)[:, None]) & (np.arange(2500)[:, None] < ends)
    assert (covered >= visible).all() and (covered != visible).any() == loose
    key_end = np.flatnonzero(visible[0].any(0))[-1] + 1
    assert made["rows"][0].tolist() == [0, loose, key_end]


def test_the_plan_sets_apart_only_one_ids_sparse_strays():
    places = np.arange(1000, dtype="i4")
    in_long_runs, padded = places // 400 % 2, np.where(places % 100 < 95, places // 100, -1)
    ids = np.stack([places // 100, places % 3, in_long_runs, padded])
    q = np.zeros((4, 1000, 1, 8), jnp.bfloat16)
    made = plan.make(families.AMPERE, *arguments.normalise(q, q, q, causal=True, segment_ids=ids))
    assert made["apart_counts"].tolist() == [[0, 0], [0, 0], [0, 0], [50, 50]]
    assert made["rows"][:, 0].tolist() == [0, 3, 1, 0]
    strays = np.flatnonzero(ids[3] == -1)
    assert made["apart_strays"][3, :50].tolist() == [[at, 95, at + 1] for at in strays]
    assert not np.asarray(made["q_spans"])[3, strays].any()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_cpu_as_default_device_gets_the_cpu_kernel(transform):
    call, _ = case(length=70).draw()
    attend = transform(lambda q: levattn.attention(**call | {"q": q}))
    on_gpu = attend(call["q"])
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = attend(call["q"])
    chosen = [(d.backend, d.environment.platform) for d in decision_log.decisions()]
    assert chosen == [("flash", "cuda"), ("flash", "cpu")]
    np.testing.assert_allclose(np.asarray(on_cpu, "f4"), np.asarray(on_gpu, "f4"), atol=2e-2)


def test_arrays_committed_to_the_cpu_get_its_kernel_or_the_way_to_it():
    q = jax.device_put(normal(1, 70, 1, 64, dtype="bfloat16"), jax.devices("cpu")[0])
    assert levattn.attention(q, q, q).devices() == q.devices()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"Fix: .*jax\.default_device"):
        jax.jit(levattn.attention)(q, q, q).block_until_ready()


@pytest.mark.parametrize("name", ["everything-dense-64-bfloat16", "packed"])
def test_loading_the_kernels_first_changes_no_result(monkeypatch, name):
    """As on several GPUs."""
    monkeypatch.setattr(targets, "_may_meet_collectives", lambda: True)
    jax.clear_caches()
    call, d_out = drawn(name)
    run = both_passes("flash", call)
    assert "_backward_loader" in run.compiled.lower(*split(call)[:2], d_out).compile().as_text()
    assert_matches(run(call, d_out), call, d_out)


@pytest.mark.parametrize("name", sorted({"packed-128", "capped-256", "paired-384"} & set(LARGE)))
def test_leaving_room_for_a_collective_changes_no_bit(monkeypatch, name):
    call, d_out = LARGE[name].draw()
    inputs = *split(call)[:2], d_out
    alone, resized = on_device("flash", call, deterministic=True)(*inputs), Route.resized
    monkeypatch.setattr(Route, "resized", lambda *x: replace(resized(*x), beside_traffic=True))
    jax.clear_caches()
    run = on_device("flash", call, deterministic=True)
    assert "beside_traffic = true" in run.lower(*inputs).as_text()
    assert jax.tree.all(jax.tree.map(jnp.array_equal, run(*inputs), alone))
    jax.clear_caches()


def test_kernels_load_first_under_scan_and_vmap(monkeypatch):
    q = normal(3, 2, 1, 70, 2, 64, dtype="bfloat16")

    def run():
        jax.clear_caches()
        attend = jax.grad(lambda q: levattn.attention(q, q, q, deterministic=True).sum())
        return jax.lax.map(jax.vmap(attend), q)

    plain = run()
    monkeypatch.setattr(targets, "_may_meet_collectives", lambda: True)
    assert jnp.array_equal(run(), plain)


def test_a_broadcast_mask_and_bias_are_not_expanded():
    q = jax.ShapeDtypeStruct((2, 2**15, 4, 64), jnp.bfloat16)
    mask, bias = (jax.ShapeDtypeStruct((2, 1, 1, 2**15), dtype) for dtype in (bool, np.float32))
    run = on_device("flash", {}).lower({"q": q, "k": q, "v": q, "bias": bias}, {"mask": mask}, q)
    assert run.compile().memory_analysis().temp_size_in_bytes < 2**29, "a full mask has 2^31 bytes"


def test_a_scan_that_saves_the_result_compiles_to_one_forward():
    names = checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP

    def layer(x, weight):
        out = levattn.attention(x, x, x, causal=True, backend="flash")
        return (out.reshape(-1, 256) @ weight).reshape(x.shape), None

    def loss(weights, x):
        saving = jax.checkpoint_policies.save_only_these_names(*names)
        return jax.lax.scan(jax.checkpoint(layer, policy=saving), x, weights)[0].sum()

    weights = jax.ShapeDtypeStruct((4, 256, 256), jnp.bfloat16)
    x = jax.ShapeDtypeStruct((2, 512, 2, 128), jnp.bfloat16)
    program = jax.jit(jax.grad(loss)).lower(weights, x).compile().as_text()
    assert (
        program.count(
            f'custom_call_target="levattn_{decision_log.decisions()[-1].implementation.name}_forward'
        )
        == 1
    )


def test_scratch_is_linear_in_tokens_whatever_the_documents():
    def compiled(length):
        q = jax.ShapeDtypeStruct((1, length, 8, 128), jnp.bfloat16)
        kv = jax.ShapeDtypeStruct((1, length, 2, 128), jnp.bfloat16)
        ids = jax.ShapeDtypeStruct((1, length), jnp.int32)
        run = on_device("flash", {"causal": True})
        return run.lower({"q": q, "k": kv, "v": kv}, {"segment_ids": ids}, q).compile()

    short, long = compiled(2**14), compiled(2**17)
    scratch = [run.memory_analysis().temp_size_in_bytes for run in (short, long)]
    print(f"scratch at 16k and 128k tokens: {[round(n / 2**20, 1) for n in scratch]} MiB")
    assert scratch[1] <= 8 * scratch[0]

    # The same program serves one document a token, where the output is the value.
    q = jax.random.normal(jax.random.key(0), (1, 2**17, 8, 128), jnp.bfloat16)
    floats = {"q": q, "k": q[:, :, :2], "v": q[:, :, 2:4]}
    got = long(floats, {"segment_ids": jnp.arange(2**17, dtype=jnp.int32)[None]}, q)
    assert jnp.array_equal(got["out"], jnp.repeat(floats["v"], 4, axis=2))

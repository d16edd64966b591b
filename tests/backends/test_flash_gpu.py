"""What only large calls show of the GPU kernels: blocks that take many items, and races.

LEVATTN_GPU_KERNEL=ampere runs these, like the conformance suite, on the other kernel.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn.backends import checkpoint_names
from support.cases import assert_matches, both_passes, case, documents, split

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
}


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
    assert program.count('custom_call_target="levattn_forward') == 1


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

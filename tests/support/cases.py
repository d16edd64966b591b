"""The calls that every backend must either get right or decline, and how to judge them."""

import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn.problem import arguments, oracle


def runs(*rows):
    """Segment ids from rows of (id, count) pairs."""
    return np.stack([np.repeat(*np.array(row).T) for row in rows]).astype(np.int32)


def documents(batch, length, median, seed=0):
    """Segment ids as Levanter packs them: rising from 0, with lengths spread widely."""
    sizes = np.random.default_rng(seed).lognormal(np.log(median), 1, (batch, length))
    ends = np.cumsum(np.maximum(sizes.astype(int), 1), axis=1)
    return np.stack([np.searchsorted(row, np.arange(length), "right") for row in ends]).astype("i4")


def normal(*shape, dtype="float32", seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.dtype(dtype))


def coins(*shape):
    return np.random.default_rng(2).random(shape) < 0.6


def patches(*shape, size=70, seed=4):
    """A dense mask whose squares are empty, full or speckled. Some queries see nothing."""
    random = np.random.default_rng(seed)
    kinds = random.integers(0, 3, (*shape[:-2], *(-(-n // size) for n in shape[-2:])))
    kinds = kinds.repeat(size, -2).repeat(size, -1)[..., : shape[-2], : shape[-1]]
    return (kinds == 1) | ((kinds == 2) & (random.random(shape) < 0.5))


def anywhere(*shape, keys, seed=5):
    """Key ranges in no order, some empty, some reversed, and some past either end."""
    start, end = np.random.default_rng(seed).integers(-20, keys + 20, (2, *shape), np.int32)
    return start, end + keys // 4


def prefix_lm(length, *prefixes):
    return None, np.maximum(np.arange(1, length + 1), np.array(prefixes)[:, None]).astype("i4")


@dataclass(frozen=True)
class Case:
    batch: int = 2
    length: int = 200
    kv_length: int | None = None
    heads: int = 4
    kv_heads: int = 2
    size: int = 64
    value_size: int | None = None
    dtype: str = "bfloat16"
    spread: float = 1.0
    """The standard deviation of q, and so of the scaled logits."""
    options: dict = field(default_factory=dict)

    def draw(self, seed=0):
        """The keywords of the call, and a cotangent."""
        random = np.random.default_rng(seed)
        kv_length, value_size = self.kv_length or self.length, self.value_size or self.size

        def array(length, heads, size, spread=1.0):
            values = spread * random.standard_normal((self.batch, length, heads, size))
            return values.astype(jnp.dtype(self.dtype))

        call = {
            "q": array(self.length, self.heads, self.size, self.spread),
            "k": array(kv_length, self.kv_heads, self.size),
            "v": array(kv_length, self.kv_heads, value_size),
            **self.options,
        }
        if call.get("dropout_rate"):
            call["dropout_key"] = jax.random.key(seed)
        d_out = array(self.length, self.heads, value_size)
        if call.get("return_lse"):
            return call, (d_out, 3 * normal(*d_out.shape[:3], seed=seed))
        return call, d_out


def case(**keywords):
    """Causal unless told otherwise. A keyword that is no field of `Case` goes to the call."""
    shape = {name: keywords.pop(name) for name in Case.__annotations__ if name in keywords}
    return Case(**shape, options={"causal": True, **keywords})


def quick_jit(function):
    """On a CPU these tests spend their time compiling, and this halves it."""
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=options if jax.default_backend() == "cpu" else None)


def split(call):
    """The arrays to differentiate, the other arrays, and what is static. Products are exact
    unless the call says otherwise."""
    floats = {name: call[name] for name in oracle.DIFFERENTIABLE if name in call}
    arrays = {
        name: value
        for name, value in call.items()
        if name not in floats and isinstance(value, np.ndarray | jax.Array | tuple)
    }
    static = {name: x for name, x in call.items() if name not in floats and name not in arrays}
    return floats, arrays, {"precision": "highest"} | static


def problem_of(call):
    floats, arrays, static = split(call)
    problems = []
    jax.eval_shape(
        lambda given: problems.append(arguments.normalise(**given, **static)[0]), floats | arrays
    )
    return problems[0]


def by_name(result):
    return dict(zip(("out", "lse"), jax.tree.leaves(result), strict=False))


def both_passes(backend, call, transform=lambda attend: attend):
    """A function of (call, d_out), compiled once for calls that differ from `call` only in data.

    Every array is a run-time input. `transform` wraps the function of (floats, other arrays).
    """
    static = split(call)[2]

    @transform
    def attend(floats, arrays):
        return levattn.attention(**floats, **arrays, **static, backend=backend)

    @quick_jit
    def compiled(floats, arrays, d_out):
        out, pull_back = jax.vjp(lambda floats: attend(floats, arrays), floats)
        return by_name(out) | pull_back(d_out)[0]

    def run(call, d_out):
        return jax.device_get(compiled(*split(call)[:2], d_out))

    run.compiled = compiled
    return run


def checker(call, d_out):
    """A function that asserts that results are right."""
    tf32 = call.get("precision") == "default" and jax.default_backend() == "gpu"
    no_meaning = ("deterministic", "precise_gradients", "precision")
    call = {name: x for name, x in call.items() if name not in no_meaning}
    deviations = oracle.judge(d_out, tf32=tf32, **call)
    like = call | {"out": call["q"], "lse": np.float32(0)}

    def check(got):
        wrong = {name: str(found) for name, found in deviations(got).items() if not found.ok}
        assert not wrong, wrong
        for name, result in got.items():
            assert result.dtype == like[name].dtype, name

    return check


def assert_matches(got, call, d_out):
    checker(call, d_out)(got)


@functools.cache
def drawn(name):
    """One of `CASES`, which all backends share. Do not change its arrays."""
    return CASES[name].draw()


@functools.cache
def checker_of(name):
    """The oracle takes longer than most backends, so they share its results too."""
    return checker(*drawn(name))


@functools.cache
def passes_of(backend, name):
    """The CPU kernel's builds all run the program that the conformance suite compiled."""
    return both_passes(backend, drawn(name)[0])


PACKED = documents(2, 200, 30)
LONG_PACKED = documents(2, 700, 120)
SINKS = 2 * normal(4)
SLOPES = 2 ** -np.linspace(1, 7, 4, dtype=np.float32)
_TWO_SIDED = runs([(0, 40), (7, 60), (3, 50)]), runs([(3, 100), (0, 130), (5, 70)])
_CACHED = np.array([650, 130], np.int32)
_PADDED = runs(
    [(-1, 30), (0, 400), (1, 404), (-1, 66)],
    [(0, 290), (-1, 10), (1, 290), (-1, 10), (2, 290), (-1, 10)],
)
_SPRINKLED = np.stack(
    [
        np.where(np.arange(1100) % each < real, np.arange(1100) // each, -1)
        for each, real in ((48, 39), (150, 149))
    ]
).astype("i4")
_EVERYTHING = {
    "window": 150,
    "causal_offset": np.array([-3, 5], np.int32),
    "soft_cap": 8.0,
    "spread": 3.0,
    "sinks": SINKS,
    "dropout_rate": 0.2,
}

CASES = {
    "causal": case(length=512, size=128),
    "unmasked": case(length=256, causal=False),
    "unmasked-ragged": case(length=333, size=128, causal=False),
    "scale": case(scale=0.3),
    "scale-negative": case(scale=-0.2, segment_ids=PACKED),
    "scale-zero": case(scale=0.0),
    "large-logits": case(spread=30.0, segment_ids=PACKED),
    "float16": case(dtype="float16", size=128),
    "float16-window-packed": case(dtype="float16", window=20, segment_ids=PACKED),
    "float32": case(dtype="float32", segment_ids=PACKED),
    **{
        f"float32-default-precision-{size}": case(
            length=333, size=size, kv_heads=kv_heads, dtype="float32", precision="default"
        )
        for size, kv_heads in ((64, 4), (128, 2), (256, 1))
    },
    **{
        f"length-{n}": case(batch=1 if n > 1000 else 2, length=n, heads=2, kv_heads=1, size=size)
        for n, size in zip((1, 2, 63, 65, 127, 129, 1025, 1536), (64, 128) * 4, strict=True)
    },
    "length-129-packed": case(length=129, size=128, segment_ids=documents(2, 129, 20)),
    "lengths-2-5": case(length=2, kv_length=5),
    "lengths-5-2": case(length=5, kv_length=2),
    "lengths-100-384": case(length=100, kv_length=384, size=128),
    "lengths-384-128": case(length=384, kv_length=128),
    "lengths-300-70-window": case(length=300, kv_length=70, window=40),
    "one-key": case(length=77, kv_length=1, causal=False, value_size=24),
    "one-key-partly-hidden": case(
        length=77,
        kv_length=1,
        causal=False,
        segment_ids=(documents(2, 77, 30), np.zeros((2, 1), "i4")),
        mask=np.random.default_rng(4).random((2, 4, 77, 1)) < 0.7,
    ),
    "one-key-with-lse": case(length=77, kv_length=1, causal=False, return_lse=True),
    "cross-attention": case(length=77, kv_length=450, causal=False),
    "packed": case(length=700, size=128, segment_ids=LONG_PACKED),
    "packed-not-causal": case(length=700, causal=False, segment_ids=LONG_PACKED),
    "packed-awkward-ids": case(
        batch=5,
        length=300,
        segment_ids=runs(
            [(0, 128), (1, 1), (2, 171)],
            [(273, 90), (274, 140), (-1, 70)],
            [(-1, 135), (0, 100), (1, 65)],
            [(4, 60), (9, 150), (4, 90)],
            [(2**31 - 1, 100), (0, 100), (-(2**31), 100)],
        ),
    ),
    "packed-scattered": case(
        length=300, size=128, segment_ids=np.random.default_rng(3).integers(-2, 3, (2, 300), "i4")
    ),
    "packed-many-ids-come-back": case(
        length=1300, segment_ids=np.random.default_rng(3).integers(-99, 99, (2, 1300), "i4")
    ),
    "packed-one-token-each": case(segment_ids=np.arange(400, dtype="i4").reshape(2, 200)),
    "packed-long-window": case(
        batch=3, length=1500, heads=2, kv_heads=1, window=300, segment_ids=documents(3, 1500, 200)
    ),
    "packed-two-sided": case(
        batch=1, length=150, kv_length=300, causal=False, segment_ids=_TWO_SIDED
    ),
    **{
        f"group-{heads // kv_heads}": case(heads=heads, kv_heads=kv_heads, segment_ids=PACKED)
        for heads, kv_heads in ((3, 3), (6, 2), (8, 2), (6, 1), (8, 1), (16, 1))
    },
    "group-3-size-128": case(heads=6, size=128),
    **{f"size-{n}": case(size=n, segment_ids=PACKED) for n in (20, 80, 96)},
    "size-256": case(length=700, size=256, segment_ids=LONG_PACKED),
    "size-192-value-128": case(length=333, size=192, value_size=128),
    "size-136-value-200-group-3": case(
        length=257, heads=6, size=136, value_size=200, return_lse=True, precise_gradients=True
    ),
    "size-32-value-72": case(size=32, value_size=72),
    "size-320": case(length=70, size=320),
    "size-512": case(length=333, size=512, segment_ids=documents(2, 333, 90), return_lse=True),
    "size-384": case(length=333, size=384, segment_ids=documents(2, 333, 90), return_lse=True),
    "size-264-split-keys": case(length=3, kv_length=1100, size=264, causal=False),
    "size-512-split-keys": case(length=3, kv_length=1100, size=512, causal=False),
    "size-64-value-400-float32": case(
        heads=6, value_size=400, dtype="float32", precision="default"
    ),
    "size-512-everything": case(size=512, mask=patches(200, 200), **_EVERYTHING),
    "size-520": case(length=70, size=520),
    "window": case(length=700, size=128, window=200),
    "window-longer-than-row": case(window=4096),
    "bidirectional": case(length=450, causal=False, bidirectional_window=64),
    "bidirectional-packed": case(causal=False, bidirectional_window=9, segment_ids=PACKED),
    "offset-static": case(length=70, kv_length=300, causal_offset=230),
    "offset-traced": case(
        batch=4, kv_length=330, size=128, causal_offset=np.array([130, 0, -140, 9999], np.int32)
    ),
    "ranges-prefix-lm": case(length=700, size=128, causal=False, key_ranges=prefix_lm(700, 300, 9)),
    "ranges-lengths": case(causal=False, key_ranges=(None, np.array([[77], [0]], np.int32))),
    "ranges-falling": case(length=450, causal=False, key_ranges=(np.arange(450, 0, -1), None)),
    "ranges-long": case(
        batch=1, length=2100, heads=1, kv_heads=1, key_ranges=(np.arange(2100) // 900 * 700, None)
    ),
    "ranges-with-holes": case(key_ranges=(0, np.where(np.arange(200) % 7 == 3, 0, 200))),
    **{
        f"ranges-anywhere-{size}": case(
            length=300,
            kv_length=410,
            size=size,
            causal=False,
            key_ranges=anywhere(2, 300, keys=410),
        )
        for size in (64, 128, 256)
    },
    "ranges-packed": case(key_ranges=anywhere(200, keys=200), segment_ids=PACKED % 3),
    "lse": case(length=333, return_lse=True),
    "lse-size-128": case(size=128, return_lse=True, segment_ids=PACKED),
    "lse-empty-rows": case(dtype="float16", causal_offset=-70, return_lse=True),
    "alibi": case(length=700, size=128, alibi_slopes=SLOPES),
    "alibi-not-causal": case(length=300, kv_length=170, causal=False, alibi_slopes=SLOPES),
    "alibi-offset": case(kv_length=330, causal_offset=np.array([130, -9]), alibi_slopes=SLOPES),
    "soft-cap": case(soft_cap=5.0, spread=10.0),
    "soft-cap-huge": case(soft_cap=3e38),
    "soft-cap-tiny": case(soft_cap=1e-20),
    "soft-cap-bias": case(soft_cap=5.0, spread=10.0, bias=normal(1, 4, 200, 200)),
    "soft-cap-size-256": case(size=256, soft_cap=50.0, spread=9.0, segment_ids=PACKED),
    "sinks": case(size=128, sinks=SINKS),
    "sinks-window-packed": case(
        length=700, heads=8, kv_heads=1, window=128, sinks=normal(8), segment_ids=LONG_PACKED
    ),
    "dropout": case(length=333, size=128, dropout_rate=0.5),
    "deterministic": case(length=700, size=128, segment_ids=LONG_PACKED, deterministic=True),
    "bias-float32": case(bias=normal(2, 4, 200, 200)),
    "bias-unshared": case(length=333, kv_length=270, bias=normal(2, 4, 333, 270, dtype="bfloat16")),
    "bias-unshared-128-everything": case(
        size=128, dtype="float16", bias=normal(2, 4, 200, 200, dtype="float16"), **_EVERYTHING
    ),
    "bias-on-keys": case(causal=False, bias=normal(4, 1, 200, dtype="bfloat16")),
    "bias-on-queries": case(soft_cap=2.0, bias=normal(2, 1, 200, 1, dtype="float16")),
    "bias-shared-128": case(length=333, size=128, bias=normal(333, 333, dtype="bfloat16")),
    "bias-size-256": case(size=256, bias=normal(4, 200, 200), segment_ids=PACKED),
    **{
        f"mask-patches-{size}": case(
            length=700,
            kv_length=650,
            size=size,
            causal=False,
            mask=patches(2, 1, 700, 650, size=270),
        )
        for size in (64, 128, 192, 256)
    },
    "mask-patches-per-head": case(length=450, size=128, mask=patches(4, 450, 450, size=150)),
    "mask-patches-per-head-256": case(length=300, size=256, mask=patches(4, 300, 300, size=150)),
    "everything-precise": case(
        segment_ids=PACKED, precise_gradients=True, return_lse=True, **_EVERYTHING
    ),
    "mask-patches-deterministic": case(
        length=450, size=128, mask=patches(450, 450, size=150), deterministic=True
    ),
    "mask-on-queries": case(length=300, mask=np.arange(300)[:, None] // 130 != 1),
    "mask-on-keys": case(causal=False, mask=coins(2, 1, 1, 200)),
    "mask-per-head": case(mask=coins(4, 200, 200), segment_ids=PACKED),
    **{
        f"everything-{size}-{dtype}": case(
            length=700, size=size, dtype=dtype, segment_ids=LONG_PACKED, **_EVERYTHING
        )
        for size, dtype in ((64, "bfloat16"), (128, "float16"), (256, "bfloat16"), (24, "float32"))
    },
    **{
        f"everything-dense-{size}-{dtype}": case(
            **{"length": 300, "size": size, "dtype": dtype, "precision": "default"},
            **{"mask": patches(2, 1, 300, 300), "bias": normal(4, 300, 300), "return_lse": True},
            **{"alibi_slopes": SLOPES, "key_ranges": (np.arange(300) // 2, None)},
            **_EVERYTHING,
        )
        for size, dtype in ((64, "bfloat16"), (128, "float32"), (256, "float16"), (192, "float32"))
    },
    # Few queries, short rows, and calls that leave most of a GPU idle.
    **{
        f"step-{size}-group-{group}": case(
            length=1, kv_length=700, heads=2 * group, size=size, causal_offset=_CACHED
        )
        for size, group in ((64, 1), (128, 4), (256, 20))
    },
    "step-everything": case(
        **{"length": 7, "kv_length": 333, "size": 80, "return_lse": True, "alibi_slopes": SLOPES},
        **{"mask": coins(2, 1, 1, 333), "bias": normal(4, 7, 333)},
        **_EVERYTHING | {"causal_offset": np.array([300, -3], np.int32)},
    ),
    "step-long-cache": case(
        **{"length": 2, "kv_length": 3001, "causal": False, "spread": 3.0, "sinks": SINKS},
        **{"mask": patches(2, 1, 1, 3001), "bias": normal(4, 1, 3001, dtype="bfloat16")},
    ),
    "few-queries-64-rows": case(
        length=32, kv_length=1500, size=128, causal_offset=_CACHED * 2, window=900, sinks=SINKS
    ),
    "few-queries-group-3": case(
        length=11, kv_length=150, heads=6, size=24, value_size=56, causal=False, dtype="float16"
    ),
    **{
        f"few-queries-everything-{dtype}": case(
            **{"length": 9, "kv_length": 1111, "size": size, "dtype": dtype, "return_lse": True},
            **{"mask": coins(2, 4, 9, 1111), "alibi_slopes": SLOPES / 8, "precision": "default"},
            **_EVERYTHING | {"causal_offset": np.array([1100, -3], np.int32), "window": 800},
        )
        for size, dtype in ((64, "bfloat16"), (104, "float32"))
    },
    "few-queries-256": case(
        **{"length": 50, "kv_length": 2100, "kv_heads": 4, "size": 256, "return_lse": True},
        **{"causal_offset": _CACHED * 3, "window": 900, "sinks": SINKS},
    ),
    "few-queries-96": case(
        **{"length": 111, "kv_length": 2100, "kv_heads": 4, "size": 96, "return_lse": True},
        **{"causal_offset": _CACHED * 3, "window": 900, "sinks": SINKS},
    ),
    "few-queries-192-strays": case(
        **{"length": 64, "kv_length": 1090, "kv_heads": 4, "size": 192, "value_size": 136},
        **{"causal": False, "dtype": "float16"},
        segment_ids=tuple(np.tile(np.arange(n, dtype="i4") // 20 % 3, (2, 1)) for n in (64, 1090)),
    ),
    "few-keys": case(length=1100, kv_length=13, size=128, causal=False, sinks=SINKS),
    **{
        f"few-keys-everything-{dtype}": case(
            **{"length": 333, "kv_length": 30, "size": 40, "dtype": dtype, "return_lse": True},
            **{"mask": coins(2, 4, 333, 30), "alibi_slopes": SLOPES / 8, "precision": "default"},
            **_EVERYTHING | {"causal_offset": np.array([-200, 3], np.int32), "window": 290},
        )
        for dtype in ("bfloat16", "float32")
    },
    "short-rows-bias": case(
        batch=40, length=49, size=32, causal=False, bias=normal(4, 49, 49, dtype="bfloat16")
    ),
    **{
        f"short-rows-everything-{dtype}": case(
            **{"length": 37, "kv_length": 64, "size": size, "dtype": dtype, "precision": "default"},
            **{"mask": coins(2, 4, 37, 64), "bias": normal(37, 64), "alibi_slopes": SLOPES},
            **_EVERYTHING | {"window": 20, "return_lse": True},
        )
        for size, dtype in ((128, "bfloat16"), (40, "float32"))
    },
    "split-keys": case(length=70, kv_length=2100, size=128, causal_offset=_CACHED * 3),
    "split-keys-everything": case(
        **{"length": 70, "kv_length": 1100, "spread": 3.0, "sinks": SINKS, "dropout_rate": 0.2},
        **{"causal": False, "return_lse": True, "mask": patches(70, 1100, size=300)},
    ),
    "split-queries": case(
        **{"length": 1101, "kv_length": 77, "causal": False, "dropout_rate": 0.2},
        **{"alibi_slopes": SLOPES / 8, "sinks": SINKS, "bias": normal(1101, 77)},
    ),
    **{
        f"bias-of-many-{size}-{dtype}": case(
            batch=9, heads=2, size=size, window=150, bias=normal(2, 200, 200, dtype=dtype)
        )
        for size, dtype in ((64, "bfloat16"), (128, "float32"), (256, "bfloat16"))
    },
    "bias-of-many-everything": case(
        batch=2,
        length=300,
        kv_length=210,
        bias=normal(300, 210),
        mask=coins(300, 210),
        **_EVERYTHING,
    ),
    **{
        f"padding-comes-back-{size}": case(length=900, size=size, segment_ids=_PADDED, **options)
        for size, options in (
            (64, {"causal": False, "return_lse": True}),
            (128, {"window": 500, "sinks": SINKS}),
            (256, {"sinks": SINKS}),
        )
    },
    **{
        f"ids-in-turns-window-{window}": case(
            length=600, segment_ids=documents(2, 600, 40) % 3, sinks=SINKS, window=window
        )
        for window in (None, 100)
    },
    "padding-comes-back-everything": case(
        length=900, segment_ids=_PADDED, alibi_slopes=SLOPES, **_EVERYTHING
    ),
    **{
        f"padding-after-short-documents-{size}-{dtype}": case(
            **{"length": 1100, "heads": 6, "size": size, "dtype": dtype, "precision": "default"},
            **{"segment_ids": _SPRINKLED, **options},
        )
        for size, dtype, options in (
            (64, "float16", {"causal": False, "return_lse": True}),
            (128, "bfloat16", {"precise_gradients": True}),
            (104, "float32", {"window": 400, "soft_cap": 5.0, "sinks": normal(6)}),
            (200, "bfloat16", {"causal_offset": np.array([-150, 30], np.int32)}),
        )
    },
    "padding-comes-back-two-sided": case(
        **{"length": 300, "kv_length": 1100, "causal": False, "spread": 3.0},
        segment_ids=(_SPRINKLED[:, :300], np.where(_SPRINKLED > 12, 99, _SPRINKLED)),
    ),
    "ids-come-back-shared-bias": case(segment_ids=PACKED % 3, bias=normal(200, 200)),
    "everything-latent-deterministic": case(
        size=192, value_size=128, segment_ids=PACKED % 3, deterministic=True, **_EVERYTHING
    ),
}


_FOR_GPU_KERNELS = ("few-", "split-", "short-rows", "bias-of-many", "padding-after", "size-512-")
NAMES = [
    pytest.param(name, marks=[pytest.mark.thorough] * name.startswith(_FOR_GPU_KERNELS))
    for name in CASES
]
"""Some cases exist to reach GPU kernels, whose checks run with --thorough. CI leaves those out."""


def random_case(seed):
    """Any shape with any options. Mostly float32, whose tolerance hides little."""
    random = np.random.default_rng(seed)

    def between(low, high):
        return int(random.integers(low, high + 1))

    def some_of(*shape):
        return [n if between(0, 1) else 1 for n in shape]

    batch, kv_heads, length, keys = between(1, 2), between(1, 2), between(1, 300), between(1, 300)
    heads = kv_heads * between(1, 5)
    options = {
        "causal_offset": random.integers(-20, 100, batch, np.int32),
        "window": between(1, 200),
        "bidirectional_window": between(0, 200),
        "key_ranges": anywhere(*some_of(batch, length), keys=keys, seed=seed),
        "segment_ids": tuple(documents(batch, n, 40, seed) % between(2, 9) for n in (length, keys)),
        "mask": ~patches(*some_of(batch, heads, length, keys), seed=seed),
        "bias": normal(*some_of(batch, heads, length), keys),
        "alibi_slopes": np.abs(normal(heads)) / 10,
        "scale": random.uniform(-0.3, 0.3),
        "soft_cap": 3.0,
        "sinks": normal(heads),
        "dropout_rate": 0.3,
        "deterministic": True,
        "return_lse": True,
    }
    chosen = {name: value for name, value in options.items() if random.random() < 0.3}
    return case(
        **{"batch": batch, "length": length, "kv_length": keys, "heads": heads},
        **{"kv_heads": kv_heads, "size": between(1, 140), "value_size": between(1, 140)},
        dtype=("float32", "float32", "bfloat16", "float32", "float16")[seed % 5],
        causal="causal_offset" in chosen or seed % 2 == 0,
        precision="default",
        **chosen,
    )


def has_pairs(machine):
    return machine.compute_capability == (9, 0) and machine.gpu_kernel != "ampere"


MAY_DECLINE = {
    "reference": lambda problem, machine: False,
    "flash": lambda problem, machine: (
        machine.platform != "cpu"
        and (
            problem.precision == "highest"
            or max(problem.head_size, problem.value_size) > (512 if has_pairs(machine) else 256)
        )
    ),
    "cudnn": lambda problem, machine: (
        problem.has_bias
        or problem.has_alibi
        or (problem.return_lse and problem.value_size > 126)
        or problem.soft_cap is not None
        or problem.dropout_rate > 0
        or problem.deterministic
        or problem.precise_gradients
        or problem.dtype == "float32"
        or max(problem.head_size, problem.value_size) > 128
        or problem.batch > 65535
        or (problem.packed and problem.q_len > 32768)
        or problem.batch * problem.q_len * problem.heads * problem.head_size >= 2**31
    ),
}
"""So that no backend can pass by declining what it is meant to serve."""

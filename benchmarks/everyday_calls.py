"""Calls of `jax.nn.dot_product_attention` from outside language-model training, and a sweep."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Call:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    size: int
    causal: bool = False
    lengths: bool = False
    """Each row uses from half to all of its keys."""
    bias: str | None = None
    """Its axes that are not 1, out of "bhqk". It has a gradient."""
    mask: str | None = None
    """Likewise. It hides a tenth of the pairs."""
    forward_only: bool = False
    dtype: str = "bfloat16"

    def dense_shape(self, axes: str) -> tuple[int, ...]:
        sizes = zip("bhqk", (self.batch, self.heads, self.queries, self.keys), strict=True)
        return tuple(size if axis in axes else 1 for axis, size in sizes)


def _step(batch: int, keys: int, heads: int, kv_heads: int, size: int) -> Call:
    return Call(batch, 1, keys, heads, kv_heads, size, lengths=True, forward_only=True)


EVERYDAY = {
    "vit-197": Call(256, 197, 197, 12, 12, 64),
    "bert-128": Call(256, 128, 128, 12, 12, 64, lengths=True),
    "tiny-64": Call(512, 64, 64, 8, 8, 32, causal=True),
    "dit-4k": Call(4, 4096, 4096, 16, 16, 72),
    "whisper-cross": Call(32, 448, 1500, 20, 20, 64),
    "prompt-cross-77": Call(16, 4096, 77, 10, 10, 64),
    "windows-49": Call(2048, 49, 49, 4, 4, 32, bias="hqk"),
    "t5-512": Call(64, 512, 512, 12, 12, 64, bias="hqk"),
    "perceiver": Call(4, 64, 32768, 8, 8, 64),
    "size-512": Call(2, 4096, 4096, 8, 2, 512, causal=True),
    "step-1x32k": _step(1, 32768, 32, 8, 128),
    "step-8x4k": _step(8, 4096, 32, 8, 128),
    "step-64x1k": _step(64, 1024, 12, 12, 64),
}


def _lengths(queries: int, keys: int, **options: bool) -> Call:
    """With the batch that gives the longer side 128k tokens, or bounds the pairs."""
    batch = max(1, min(4096, 2**17 // max(queries, keys), 2**25 // (queries * keys)))
    return Call(batch, queries, keys, 8, 8, 64, **options)


_MIDDLING, _STEP = Call(16, 1024, 1024, 8, 8, 64), EVERYDAY["step-8x4k"]
_SIDES = (1, 16, 200, 4096, 131072)
SWEEP = {
    **{f"{q}-on-{k}": _lengths(q, k) for q in _SIDES for k in _SIDES if q * k < 2**28},
    **{f"{q}-on-16k-forward": _lengths(q, 16384, forward_only=True) for q in (8, 48, 500)},
    **{f"batch-{n}": Call(n, 96, 96, 4, 4, 64, causal=True) for n in (1, 64, 4096)},
    "small-512": Call(1, 512, 512, 8, 8, 64),
    "small-8x128": Call(8, 128, 128, 12, 12, 64),
    "small-group-4": Call(1, 256, 256, 32, 8, 128, causal=True),
    "small-group-16": Call(1, 512, 512, 16, 1, 64),
    "small-size-256": Call(1, 512, 512, 8, 8, 256, causal=True),
    "middling-8x512": Call(8, 512, 512, 12, 12, 64),
    "middling-4x512": Call(4, 512, 512, 16, 16, 128),
    "middling-1k": Call(1, 1024, 1024, 16, 16, 128),
    "forward-8x512": Call(8, 512, 512, 12, 12, 64, forward_only=True),
    "forward-8x512-lengths": Call(8, 512, 512, 12, 12, 64, lengths=True, forward_only=True),
    "forward-1k-causal": Call(1, 1024, 1024, 32, 8, 128, causal=True, forward_only=True),
    **{
        f"{q}-on-2k-size-{n}": Call(32, q, 2048, 8, 8, n)
        for q in (4, 64, 128, 256)
        for n in (128, 256)
    },
    **{f"size-{n}": replace(_MIDDLING, size=n) for n in (8, 32, 40, 96, 160, 256, 384)},
    **{f"group-{n}": Call(4, 2048, 2048, 24, 24 // n, 128, causal=True) for n in (1, 3, 24)},
    **{f"bias-{x}": replace(_MIDDLING, bias=x) for x in ("bk", "qk", "hqk", "bqk", "bhqk")},
    **{f"mask-{x}": replace(_MIDDLING, mask=x) for x in ("bk", "qk", "bqk", "bhqk")},
    **{
        f"step-{b}x{k}k": replace(_STEP, batch=b, keys=1024 * k, lengths=False)
        for b, k in ((1, 2), (3, 4), (20, 1), (200, 1))
    },
    "step-group-32": replace(_STEP, kv_heads=1),
    "step-size-256": replace(_STEP, heads=16, size=256),
    "step-mask": replace(_STEP, lengths=False, mask="bk"),
    "step-bias": replace(_STEP, bias="hk"),
    "step-float32": replace(_STEP, dtype="float32"),
    "short-float32": replace(EVERYDAY["tiny-64"], dtype="float32"),
    "vit-float32": replace(EVERYDAY["vit-197"], dtype="float32"),
}

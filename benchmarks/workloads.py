"""The attention layers that speed is judged on. All are causal, but for the prefixes."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Workload:
    batch: int
    length: int
    heads: int
    kv_heads: int
    size: int
    document_median: int | None = None
    """Rows pack documents of log-normal length with this median."""
    window: int | None = None
    soft_cap: float | None = None
    sinks: bool = False
    dtype: str = "bfloat16"
    prefixes: tuple[int, ...] = ()
    """For each row, the keys that all its queries see."""
    form: str = "ids"
    """How the mask reaches us: as "ids" and a window, as "ranges", or as a dense "mask"."""
    alibi: str | None = None
    """As "slopes", or as a dense float32 "bias" that the batch shares. It has no gradient."""

    def is_plain(self) -> bool:
        """It needs no more than the fused libraries have: 16 bits, documents and a window."""
        extras = self.soft_cap or self.sinks or self.prefixes or self.alibi
        return not extras and self.dtype != "float32"

    def document_starts(self) -> np.ndarray:
        """bool [batch, length]. One stream of documents is cut into rows."""
        starts = np.zeros(self.batch * self.length, bool)
        if self.document_median is not None:
            rng = np.random.default_rng(0)
            lengths = rng.lognormal(np.log(self.document_median), 1.0, starts.size)
            positions = lengths.astype(np.int64).clip(min=1).cumsum()
            starts[positions[positions < starts.size]] = True
        starts[:: self.length] = True
        return starts.reshape(self.batch, self.length)

    def segment_ids(self) -> np.ndarray:
        return self.document_starts().cumsum(1, dtype=np.int32) - 1

    def key_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """The whole mask, as int32 [batch, length]."""
        positions = np.arange(self.length)
        starts = np.maximum.accumulate(self.document_starts() * positions, axis=1)
        starts = np.maximum(starts, positions + 1 - (self.window or self.length))
        ends = np.maximum(positions + 1, np.reshape(self.prefixes or 0, (-1, 1)))
        return starts.astype(np.int32), np.broadcast_to(ends, starts.shape).astype(np.int32)

    def slopes(self) -> np.ndarray:
        return 2 ** (-8 * np.arange(1, self.heads + 1, dtype=np.float32) / self.heads)

    def flops(self) -> float:
        """Of both passes: seven products, over the pairs that the mask allows."""
        starts, ends = self.key_ranges()
        return 14.0 * self.size * self.heads * int((ends - starts).sum())


WORKLOADS = {
    "llama-4k": Workload(4, 4096, 32, 8, 128),
    "llama-32k": Workload(1, 32768, 32, 8, 128),
    "mistral-16k-window": Workload(1, 16384, 32, 8, 128, window=4096),
    "llama-16k-packed": Workload(2, 16384, 32, 8, 128, 2000),
    "llama-4k-packed": Workload(8, 4096, 32, 8, 128, 700),
    "sft-4k-packed": Workload(8, 4096, 32, 8, 128, 150),
    "gpt2-1k-packed": Workload(64, 1024, 12, 12, 64, 700),
    "gemma2-8k-packed": Workload(4, 8192, 16, 8, 256, 2000, soft_cap=50.0),
    "gptoss-8k-packed": Workload(4, 8192, 64, 8, 64, 2000, window=128, sinks=True),
    "snowball-64k-packed": Workload(1, 65536, 20, 5, 128, 2000, window=2048),
    "hero-4k-packed": Workload(8, 4096, 48, 12, 128, 700, window=512),
}

_LLAMA, _PREFIXES = WORKLOADS["llama-4k"], (512, 1024, 2048, 300)
OTHER_CALLS = {
    "float32": replace(_LLAMA, dtype="float32"),
    "float32-packed": replace(_LLAMA, dtype="float32", document_median=700),
    "prefix-ranges": replace(_LLAMA, prefixes=_PREFIXES, form="ranges"),
    "prefix-mask": replace(_LLAMA, prefixes=_PREFIXES, form="mask"),
    "alibi-slopes": replace(_LLAMA, alibi="slopes"),
    "alibi-bias": replace(_LLAMA, alibi="bias"),
    "packed-ranges": replace(WORKLOADS["llama-4k-packed"], form="ranges"),
    "window-ranges": replace(WORKLOADS["mistral-16k-window"], form="ranges"),
    "hero-ranges": replace(WORKLOADS["hero-4k-packed"], form="ranges"),
    "one-key-head": Workload(1, 32768, 4, 1, 128),
    "two-key-heads-packed": Workload(1, 65536, 8, 2, 128, 2000),
}
"""Other dtypes, masks in other forms, and the long rows of a device under tensor parallelism."""

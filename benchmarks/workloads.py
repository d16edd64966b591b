"""The attention layers that speed is judged on. All are causal and in bfloat16."""

from dataclasses import dataclass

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

    def flops(self) -> float:
        """Of both passes: seven products, over the pairs that the mask allows."""
        positions = np.arange(self.length)
        first_key = np.maximum.accumulate(self.document_starts() * positions, axis=1)
        pairs = (positions - first_key + 1).clip(max=self.window).sum()
        return 14.0 * self.size * self.heads * pairs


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
}

"""Times forward + backward of PyTorch's FlashAttention-2, the yardstick for the Ampere kernel.

    python benchmarks/flash_attention_2.py
    LEVATTN_GPU_KERNEL=ampere python benchmarks/attention.py --contenders flash

It gets its best case: the documents' offsets made beforehand, and the longest as a constant.
"""

import statistics
import time

import numpy as np
import torch

from workloads import WORKLOADS, Workload


def milliseconds(w: Workload) -> float:
    def normal(heads: int) -> torch.Tensor:
        rows = (w.batch * w.length,) if w.document_median else (w.batch, w.length)
        return torch.randn(*rows, heads, w.size, dtype=torch.bfloat16, device="cuda")

    q, k, v = (normal(heads).requires_grad_() for heads in (w.heads, w.kv_heads, w.kv_heads))
    d_out = normal(w.heads)
    bounds = np.append(np.flatnonzero(w.document_starts()), w.batch * w.length)
    longest = int(np.diff(bounds).max())
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cuda") if w.document_median else None
    window = {"window_size_left": w.window - 1, "window_size_right": 0} if w.window else {}

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            out = torch.ops.aten._flash_attention_forward(
                q, k, v, offsets, offsets, longest, longest, 0.0, True, False, **window
            )[0]
            torch.autograd.grad(out, (q, k, v), d_out)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    seconds_each(1)
    count = 1 + int(0.06 / seconds_each(1))
    return 1000 * statistics.median(seconds_each(count) for _ in range(6))


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}: ms for forward + backward")
    for name, workload in WORKLOADS.items():
        if not workload.soft_cap and not workload.sinks:
            print(f"{name:<20}fa2 {milliseconds(workload):.2f}", flush=True)

"""Times PyTorch's attention for `cpu.py`, in a process of its own with its own threads.

The first line of input names a workload of `cpu_workloads.py`, and is answered with PyTorch's
version. Each further line is answered with the seconds of one forward and backward pass.
"""

import sys
import time

import torch

from cpu_workloads import CPU_WORKLOADS


def main() -> None:
    w = CPU_WORKLOADS[input()]
    q, k, v, d_out = (
        torch.randn(w.batch, heads, w.length, w.size, requires_grad=True)
        for heads in (w.heads, w.kv_heads, w.kv_heads, w.heads)
    )
    # Its best case: heads before positions, and the mask made beforehand.
    options = {"is_causal": True}
    if w.document_median:
        ids = torch.from_numpy(w.segment_ids())
        options = {"attn_mask": (ids[:, None, :, None] == ids[:, None, None, :]).tril()}
    print(torch.__version__, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, enable_gqa=w.heads != w.kv_heads, **options
        )
        torch.autograd.grad(out, (q, k, v), d_out)
        print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main()

"""Times PyTorch's GPU attention for `attention.py`, in a process of its own.

The arguments are a peer and workloads. It prints PyTorch's version and the workloads that the peer
takes, and then answers each line `WORKLOAD COUNT` with the seconds of a forward and backward pass.
"""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from workloads import OTHER_CALLS, WORKLOADS, Workload

ALL = WORKLOADS | OTHER_CALLS
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Shape = Callable[[int], tuple[int, ...]]
"""Of an array with that many heads."""


def flash_attention_2(w: Workload) -> tuple[Attend, Shape]:
    """It gets the documents' offsets made beforehand, and the longest as a constant."""
    rows = (w.batch * w.length,) if w.document_median else (w.batch, w.length)
    bounds = np.append(np.flatnonzero(w.document_starts()), w.batch * w.length)
    longest = int(np.diff(bounds).max())
    offsets = torch.tensor(bounds, dtype=torch.int32) if w.document_median else None
    window = {"window_size_left": w.window - 1, "window_size_right": 0} if w.window else {}

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return torch.ops.aten._flash_attention_forward(
            q, k, v, offsets, offsets, longest, longest, 0.0, True, False, **window
        )[0]

    return attend, lambda heads: (*rows, heads, w.size)


def flex(w: Workload) -> tuple[Attend, Shape]:
    """It gets head-major arrays, the mask and ALiBi as functions, and its block mask ready."""
    ids, prefixes, slopes = map(torch.tensor, (w.segment_ids(), w.prefixes, w.slopes()))

    def visible(row, _, query, key):
        if w.prefixes:
            return (key <= query) | (key < prefixes[row])
        if w.document_median:
            return (key <= query) & (ids[row, query] == ids[row, key])
        return key <= query

    def alibi(score, _, head, query, key):
        return score + slopes[head] * (key - query)

    attend = functools.partial(
        torch.compile(flex_attention, dynamic=False),
        score_mod=alibi if w.alibi else None,
        block_mask=create_block_mask(visible, w.batch, None, w.length, w.length, ids.device),
        enable_gqa=True,
    )
    return attend, lambda heads: (w.batch, heads, w.length, w.size)


def takes(peer: str, w: Workload) -> bool:
    """flex stands in where the fused libraries have no such call."""
    if peer == "fa2":
        return w.is_plain()
    return not (w.is_plain() or w.window or w.soft_cap or w.sinks)


def warm_timer(w: Workload, attend: Attend, shape: Shape) -> Callable[[int], float]:
    q, k, v, d_out = (
        torch.randn(shape(heads), dtype=getattr(torch, w.dtype))
        for heads in (w.heads, w.kv_heads, w.kv_heads, w.heads)
    )
    floats = [array.requires_grad_() for array in (q, k, v)]

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            torch.autograd.grad(attend(*floats), floats, d_out)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    seconds_each(1)
    return seconds_each


def serve(peer: str, *names: str) -> None:
    torch.set_default_device("cuda")
    torch.set_float32_matmul_precision("high")  # TF32, which is JAX's default
    build = {"fa2": flash_attention_2, "flex": flex}[peer]
    calls = {name: build(ALL[name]) for name in names if takes(peer, ALL[name])}
    timer = functools.lru_cache(1)(lambda name: warm_timer(ALL[name], *calls[name]))
    for name in calls:  # flex compiles
        timer(name)
    print(torch.__version__, *calls, flush=True)
    for name, count in map(str.split, sys.stdin):
        print(timer(name)(int(count)), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])

"""The implementations that `attention.py` times.

Each takes a workload and gives a function of (floats, segment ids), or None if it cannot run it.
Ours and stock Levanter read the ids at run time. The two libraries get their best case: offsets
made beforehand, and the number and greatest length of the documents as constants.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import levattn
from levattn.cli.bench import trial
from levattn.problem import arguments
from workloads import Workload

Attend = Callable[[dict[str, jax.Array], jax.Array | None], jax.Array]


def _keywords(w: Workload, ids: Any) -> dict[str, Any]:
    return {"causal": True, "window": w.window, "soft_cap": w.soft_cap, "segment_ids": ids}


def ours(w: Workload, backend: str, deterministic: bool = False) -> Attend:
    return lambda floats, ids: levattn.attention(
        **floats, **_keywords(w, ids), backend=backend, deterministic=deterministic
    )


def stock(w: Workload) -> Attend | None:
    if importlib.util.find_spec("levanter") is None:
        return None

    def attend(floats: dict[str, jax.Array], ids: jax.Array | None) -> jax.Array:
        problem, _ = arguments.normalise(**floats, **_keywords(w, ids))
        return trial.stock(problem, **floats, segment_ids=(ids, ids))

    return attend


def cudnn_best_case(w: Workload) -> Attend | None:
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    if w.soft_cap or w.sinks:
        return None
    options: dict[str, Any] = {"mask_type": MaskType.CAUSAL}
    if w.document_median:
        rows = [np.flatnonzero(row) for row in w.document_starts()]
        most = max(map(len, rows))
        offsets = np.full((w.batch, most + 1), -1, np.int32)
        lengths = np.full((w.batch, most), -1, np.int32)
        for b, starts in enumerate(rows):
            offsets[b, : len(starts)] = starts
            lengths[b, : len(starts)] = np.diff(starts, append=w.length)
        options = {"mask_type": MaskType.PADDING_CAUSAL}
        options |= {"q_seqlen": lengths, "kv_seqlen": lengths}
        options |= {"q_offsets": offsets, "kv_offsets": offsets}
    return lambda f, _: dot_product_attention(
        f["q"], f["k"], f["v"], scale=w.size**-0.5, sliding_window_length=w.window, **options
    )


def flash_attention_3(w: Workload) -> Attend | None:
    if w.soft_cap or w.sinks or w.size != 128 or not importlib.util.find_spec("flash_attn3_jax"):
        return None
    from flash_attn3_jax import flash_mha, flash_mha_varlen

    options = {"is_causal": True, "window_size": (w.window - 1, 0) if w.window else (-1, -1)}
    if not w.document_median:
        return lambda f, _: flash_mha(f["q"], f["k"], f["v"], **options)
    bounds = np.append(np.flatnonzero(w.document_starts()), w.batch * w.length).astype(np.int32)
    longest = int(np.diff(bounds).max())

    def attend(floats: dict[str, jax.Array], _: jax.Array | None) -> jax.Array:
        flat = (floats[name].reshape(w.batch * w.length, -1, w.size) for name in "qkv")
        out = flash_mha_varlen(*flat, bounds, max_seqlen_q=longest, max_seqlen_k=longest, **options)
        return out.reshape(floats["q"].shape)

    return attend


CONTENDERS: dict[str, Callable[[Workload], Attend | None]] = {
    "flash": functools.partial(ours, backend="flash"),
    "deterministic": functools.partial(ours, backend="flash", deterministic=True),
    "fa3": flash_attention_3,
    "cudnn-best": cudnn_best_case,
    "cudnn": functools.partial(ours, backend="cudnn"),
    "reference": functools.partial(ours, backend="reference"),
    "stock": stock,
}

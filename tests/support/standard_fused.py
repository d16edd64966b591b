"""Causal attention that rounds to 16 bits where FlashAttention does, and is exact elsewhere."""

import numpy as np


def run(q, k, v, d_out):
    """The output and the gradients, for one row with one key head."""
    dtype, scale = q.dtype, q.shape[3] ** -0.5
    q, k, v, d_out = (x[0].swapaxes(0, 1).astype("f8") for x in (q, k, v, d_out))

    def rounded(x):
        return x.astype(dtype).astype("f8")

    logits = np.where(np.tri(q.shape[1], dtype=bool), scale * q @ k.mT, -np.inf)
    weights = np.exp(logits - logits.max(2, keepdims=True))
    total = weights.sum(2, keepdims=True)
    out = rounded(rounded(weights) @ v / total)
    d_logits = rounded(weights / total * (d_out @ v.mT - (d_out * out).sum(2, keepdims=True)))
    results = {
        "out": out,
        "q": scale * d_logits @ k,
        "k": scale * (d_logits.mT @ q).sum(0, keepdims=True),
        "v": (rounded(weights / total).mT @ d_out).sum(0, keepdims=True),
    }
    return {name: x.swapaxes(0, 1)[None].astype(dtype) for name, x in results.items()}

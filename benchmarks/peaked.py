"""Inputs on which fused attention loses accuracy, because a few keys have nearly all the weight."""

from collections.abc import Callable

import numpy as np

Arrays = tuple[np.ndarray, np.ndarray]
"""q and k, as [1, length, heads, size]."""


def _first_key_above(logits: float) -> Callable[[np.ndarray, np.ndarray], Arrays]:
    def change(q: np.ndarray, k: np.ndarray) -> Arrays:
        root = (logits * q.shape[3] ** 0.5) ** 0.5
        q[..., 0], k[..., 0] = root, 0
        k[:, 0], k[:, 0, :, 0] = 0, root
        return q, k

    return change


def _like_an_earlier_key(q: np.ndarray, k: np.ndarray) -> Arrays:
    earlier = np.random.default_rng(1).integers(np.arange(q.shape[1]) + 1)
    return 1.5 * k[:, earlier].repeat(q.shape[2] // k.shape[2], axis=2) + 0.3 * q, k


CHANGES = {
    "Standard normal": lambda q, k: (q, k),
    "q times 40": lambda q, k: (40 * q, k),
    "The first key's logit is 10 above the rest": _first_key_above(10),
    "The same, 16 above": _first_key_above(16),
    "Each q is 1.5 times an earlier key, plus noise": _like_an_earlier_key,
}


def draw(name: str, length: int, dtype: type) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """q, k and v with 8 heads and 2 key heads of size 128, and a cotangent."""
    random = np.random.default_rng(0)
    q, k, v, d_out = (random.standard_normal((1, length, n, 128)) for n in (8, 2, 2, 8))
    q, k = CHANGES[name](q, k)
    return {"q": q.astype(dtype), "k": k.astype(dtype), "v": v.astype(dtype)}, d_out.astype(dtype)

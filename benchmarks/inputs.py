"""The arrays of a workload, as `levattn.attention` takes them."""

from typing import Any

import jax
import jax.numpy as jnp

from workloads import Workload

Arrays = dict[str, Any]


def draw(w: Workload) -> tuple[Arrays, Arrays, jax.Array]:
    """The arrays to differentiate, the other run-time inputs, and the output's cotangent."""
    keys = iter(jax.random.split(jax.random.key(0), 5))

    def normal(heads: int) -> jax.Array:
        return jax.random.normal(next(keys), (w.batch, w.length, heads, w.size)).astype(w.dtype)

    floats = {"q": normal(w.heads), "k": normal(w.kv_heads), "v": normal(w.kv_heads)}
    if w.sinks:
        floats["sinks"] = jax.random.normal(next(keys), (w.heads,))
    return floats, _mask(w) | _alibi(w), normal(w.heads)


def static(w: Workload) -> dict[str, Any]:
    """The keywords that are known at trace time."""
    banded = {"causal": True, "window": w.window} if w.form == "ids" else {}
    return banded | {"soft_cap": w.soft_cap}


def _mask(w: Workload) -> Arrays:
    if w.form == "ids":
        return {"segment_ids": jnp.asarray(w.segment_ids())} if w.document_median else {}
    starts, ends = map(jnp.asarray, w.key_ranges())
    if w.form == "ranges":
        return {"key_ranges": (starts, ends)}
    keys = jnp.arange(w.length)
    return {"mask": ((starts[..., None] <= keys) & (keys < ends[..., None]))[:, None]}


def _alibi(w: Workload) -> Arrays:
    slopes, positions = jnp.asarray(w.slopes()), jnp.arange(w.length)
    if w.alibi == "bias":
        return {"bias": -slopes[None, :, None, None] * jnp.abs(positions[:, None] - positions)}
    return {"alibi_slopes": slopes} if w.alibi else {}

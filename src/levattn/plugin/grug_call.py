"""Translates a call of `levanter.grug.attention.attention`, which Marin's models use."""

import functools
import inspect
from typing import Any

import jax.numpy as jnp
from levanter.grug.attention import AttentionMask

from levattn.plugin import cute_kernels, stock_kernels
from levattn.plugin.routing import Call, route
from levattn.plugin.unknowns import unknown_arguments, unknown_mask_parts
from levattn.problem import arguments

REQUIRED = ("q", "k", "v", "mask")
_REPLACED = ("implementation",)
"""It picks an implementation, which is our key's job. On a GPU the model always fills it in."""
_MASK_FIELDS = ("is_causal", "segment_ids", "sliding_window", "fa4_bounds", "thd_segment_metadata")


def translate(bound: inspect.BoundArguments) -> Call:
    q, k, v, mask = (bound.arguments[name] for name in REQUIRED)
    objections = list(unknown_arguments(bound, REQUIRED + _REPLACED))

    options: dict[str, Any] = {}
    if isinstance(mask, AttentionMask):
        objections += unknown_mask_parts(mask, AttentionMask, _MASK_FIELDS, "materialize_mask")
        options = _structured(mask, q.shape[1])
    elif mask is not None:
        if mask.ndim not in (2, 3):
            raise ValueError(f"A dense mask must be [batch, q, k] or [q, k], got {mask.shape}.")
        options = {"mask" if mask.dtype == jnp.bool_ else "bias": mask[..., None, :, :]}

    problem, operands = arguments.normalise(q.astype(v.dtype), k, v, **options)
    serving = {
        "stock": stock_kernels.named(bound.arguments.get("implementation") or "reference"),
        "loans": cute_kernels.for_call(problem, bound.arguments),
        "objections": objections,
    }
    return Call(problem, operands, lambda x: x.out, serving)


def _structured(mask: Any, q_len: int) -> dict[str, Any]:
    if (bounds := getattr(mask, "fa4_bounds", None)) is not None:
        # Key k is visible if valid[b, q] and lower[b, q] <= k <= q, whatever else the mask holds.
        lower, valid = bounds
        return {"causal": True, "key_ranges": (lower, jnp.where(valid, q_len, 0))}
    options = {"causal": mask.is_causal, "segment_ids": _segment_ids(mask, q_len)}
    window = mask.sliding_window
    if mask.is_causal or window is None or window < 1:
        return options | {"window": window}
    # This mask's window only limits how far back a query looks.
    return options | {"key_ranges": (jnp.arange(q_len) - min(window - 1, q_len), None)}


def _segment_ids(mask: Any, q_len: int) -> Any:
    """Up to Levanter 0.2.119 a mask may list its documents' lengths, beside its ids or alone."""
    listed = getattr(mask, "thd_segment_metadata", None)
    if mask.segment_ids is not None or listed is None:
        return mask.segment_ids and tuple(mask.segment_ids)
    ends = listed.segment_lengths.cumsum(-1)
    return (ends[..., None] <= jnp.arange(q_len)).sum(-2)


attend = functools.partial(route, translate, REQUIRED)

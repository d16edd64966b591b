"""Translates a call of `levanter.grug.attention.attention`, which the snowball model uses."""

import dataclasses
import inspect
from typing import Any

import jax.numpy as jnp
from levanter.grug.attention import AttentionMask

from levattn.plugin.call import Call, unknown_arguments, unknown_mask_parts
from levattn.problem import arguments
from levattn.problem.operands import UNBOUNDED

REQUIRED = ("q", "k", "v", "mask")
_REPLACED = ("implementation",)
"""It picks an implementation, which is our key's job. On a GPU the model always fills it in."""
_MASK_FIELDS = ("is_causal", "segment_ids", "sliding_window")


def translate(bound: inspect.BoundArguments) -> Call:
    q, k, v, mask = (bound.arguments[name] for name in REQUIRED)
    objections = list(unknown_arguments(bound, REQUIRED + _REPLACED))

    options: dict[str, Any] = {}
    if isinstance(mask, AttentionMask):
        objections += unknown_mask_parts(mask, AttentionMask, _MASK_FIELDS, "materialize_mask")
        options = {
            "causal": mask.is_causal,
            "window": mask.sliding_window,
            "segment_ids": mask.segment_ids and tuple(mask.segment_ids),
        }
    elif mask is not None:
        if mask.ndim not in (2, 3):
            raise ValueError(f"A dense mask must be [batch, q, k] or [q, k], got {mask.shape}.")
        options = {"mask" if mask.dtype == jnp.bool_ else "bias": mask[..., None, :, :]}

    problem, operands = arguments.normalise(q.astype(v.dtype), k, v, **options)
    if problem.window is not None and not problem.causal:
        # This mask's window only limits how far back a query looks.
        problem = dataclasses.replace(problem, window=None, shifted=True)
        operands = operands._replace(band=operands.band.at[:, 1].set(UNBOUNDED))
    return Call(problem=problem, operands=operands, objections=objections, finish=lambda out: out)

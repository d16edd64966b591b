"""Translates a call of `levanter.layers.attention.ragged_paged_attention`."""

import inspect
from typing import Any

import haliax as hax
import jax

from levattn.backends.runner import Runner
from levattn.machines import detection
from levattn.plugin import layout
from levattn.plugin.call import Call, unknown_arguments
from levattn.problem import paged
from levattn.selection.choice import Stock
from levattn.sharding import paged as sharding

REQUIRED = ("q", "kv_pages", "kv_lens", "page_indices", "cu_q_lens", "num_seqs")
_HONOURED = ("sm_scale", "soft_cap")
_Q_AXES = ("position", "kv_head", "q_heads_per_group", "head_size")


def translate(bound: inspect.BoundArguments) -> Call:
    given = bound.arguments
    q = given["q"].rearrange(_Q_AXES)
    cache, *tables = (getattr(given[name], "array", given[name]) for name in REQUIRED[1:])
    plain_q, scale = q.array.reshape(q.array.shape[0], -1, q.array.shape[3]), given.get("sm_scale")
    if isinstance(scale, jax.core.Tracer):  # kernels take the scale as a constant
        plain_q, scale = plain_q * scale, 1.0
    problem, operands = paged.normalise(
        plain_q, cache, *tables, scale=scale, soft_cap=given.get("soft_cap")
    )
    # Levanter's default mapping leaves the cache whole on every device, and so do we then.
    heads = layout.mesh_axes("kv_head") if layout.has_mapping() else None
    cut = sharding.cut_for(problem, operands, heads)

    def run(runner: Runner) -> Any:
        out = sharding.run(runner, cut, operands).reshape(q.array.shape)
        return hax.named(out, q.axes).rearrange(given["q"].axes)

    return Call(
        local=cut.local,
        machine=detection.holding(operands.kv_pages),
        stock=Stock("ragged_paged_attention"),
        objections=list(unknown_arguments(bound, REQUIRED + _HONOURED)),
        run=run,
    )

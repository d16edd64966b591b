"""Translates a call of `levanter.layers.attention.ragged_paged_attention`."""

import functools
import inspect
from typing import Any

import haliax as hax
from jax.sharding import PartitionSpec

from levattn.plugin import layout, model_layers, stock_kernels
from levattn.plugin.routing import Call, route
from levattn.plugin.unknowns import unknown_arguments
from levattn.problem import paged, values

REQUIRED = ("q", "kv_pages", "kv_lens", "page_indices", "cu_q_lens", "num_seqs")
_HONOURED = ("sm_scale", "soft_cap")
_Q_AXES = ("position", "kv_head", "q_heads_per_group", "head_size")


def translate(window: int | None, bound: inspect.BoundArguments) -> Call:
    given = bound.arguments
    q = given["q"].rearrange(_Q_AXES)
    cache, *tables = (getattr(given[name], "array", given[name]) for name in REQUIRED[1:])
    plain_q = q.array.reshape(q.array.shape[0], -1, q.array.shape[3])
    plain_q, scale = values.fold_scale(plain_q, given.get("sm_scale"))
    problem, operands = paged.normalise(
        plain_q, cache, *tables, scale=scale, soft_cap=given.get("soft_cap"), window=window
    )
    # Levanter's default mapping leaves the cache whole on every device, and so do we then.
    spec = PartitionSpec(None, None, layout.mesh_axes("kv_head")) if layout.has_mapping() else None
    stock = stock_kernels.named("ragged_paged_attention", lacks="window")
    objections = list(unknown_arguments(bound, REQUIRED + _HONOURED))

    def finish(out: Any) -> Any:
        return hax.named(out.astype(q.dtype).reshape(q.array.shape), q.axes).rearrange(
            given["q"].axes
        )

    return Call(problem, operands, finish, {"stock": stock, "spec": spec, "objections": objections})


def attend(stock: Any, *args: Any, **kwargs: Any) -> Any:
    with_window = functools.partial(translate, model_layers.next_paged_window())
    return route(with_window, REQUIRED, stock, *args, **kwargs)

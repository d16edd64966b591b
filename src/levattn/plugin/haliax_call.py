"""Translates a call of `levanter.layers.attention.dot_product_attention`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import haliax as hax
import jax
import jax.numpy as jnp
from haliax import NamedArray
from jax.sharding import PartitionSpec
from levanter.layers.attention import AttentionBackend, AttentionMask

from levattn.plugin import layout as layouts
from levattn.plugin import model_layers, stock_kernels
from levattn.plugin.layout import Dimension, Layout, to_named, to_plain
from levattn.plugin.model_layers import LayerMask
from levattn.plugin.routing import Call, route
from levattn.plugin.unknowns import unknown_arguments, unknown_mask_parts
from levattn.problem import arguments, values
from levattn.problem.operands import UNBOUNDED

REQUIRED = ("QPos", "KPos", "Key", "query", "key", "value")
_HONOURED = (
    *("mask", "bias", "attention_dtype", "precision", "dropout", "inference", "prng"),
    *("logits_soft_cap", "scaling_factor", "attn_sink"),
)
_REPLACED = ("use_flash", "attn_backend", "flash_block_size")
"""They pick and tune an implementation, which is our key's job. Models hard-code them."""
_MASK_FIELDS = (
    *("is_causal", "causal_offset", "explicit_mask", "segment_ids"),
    *("sliding_window", "bidirectional_window"),
)


def translate(bound: inspect.BoundArguments) -> Call:
    given = bound.arguments
    q_positions, kv_positions, head_size, q, k, v = (given[name] for name in REQUIRED)
    if hax.axis_name(q_positions) == hax.axis_name(kv_positions):
        raise ValueError(f"QPos and KPos must have different names, got {q_positions} for both.")
    objections = list(unknown_arguments(bound, REQUIRED + _HONOURED + _REPLACED))

    layer = given.get("mask") if isinstance(given.get("mask"), LayerMask) else None
    mask = layer.mask if layer else given.get("mask")
    if isinstance(mask, AttentionMask):
        objections += unknown_mask_parts(mask, AttentionMask, _MASK_FIELDS, "materialize")
    elif mask is None or isinstance(mask, NamedArray):
        mask = AttentionMask(explicit_mask=mask)
    else:
        raise TypeError(f"mask must be an AttentionMask or a NamedArray, got {type(mask)}.")
    offset = mask.causal_offset if mask.is_causal else None
    ids, sinks = mask.segment_ids or (), given.get("attn_sink")

    layout = layouts.infer(
        q,
        k,
        v,
        q_positions=q_positions,
        kv_positions=kv_positions,
        head_size=head_size,
        per_example=[x for x in (*ids, offset) if isinstance(x, NamedArray)],
        per_head=[] if sinks is None else [sinks],
    )

    def like_scores(x: NamedArray | None) -> jax.Array | None:
        return None if x is None else to_plain(x, layout.scores, broadcastable=True)

    plain_q = to_plain(q, layout.q).astype(_input_dtype(q.dtype, given.get("attention_dtype")))
    plain_q, scale = values.fold_scale(plain_q, given.get("scaling_factor"))
    explicit = like_scores(mask.explicit_mask)
    problem, operands = arguments.normalise(
        plain_q,
        to_plain(k, layout.k),
        to_plain(v, layout.v),
        **_positions(mask, layer, layout, plain_q.shape[1]),
        segment_ids=_segment_ids(ids, layout) if ids else None,
        mask=None if explicit is None else explicit.astype(bool),
        bias=like_scores(given.get("bias")),
        scale=scale,
        soft_cap=given.get("logits_soft_cap"),
        sinks=None if sinks is None else to_plain(sinks, [layout.heads]),
        dropout_rate=0.0 if given.get("inference", True) else given.get("dropout", 0.0),
        dropout_key=given.get("prng"),
        precision=given.get("precision"),
    )
    stock = stock_kernels.named(_stock_name(given))
    options = {"stock": stock, "spec": _spec(layout), "objections": objections}
    return Call(problem, operands, lambda x: to_named(x.out.astype(q.dtype), layout, q), options)


def _positions(mask: Any, layer: LayerMask | None, layout: Layout, q_len: int) -> dict[str, Any]:
    """The keywords that limit a query's keys by position."""
    offset = mask.causal_offset if mask.is_causal else None
    offset = to_plain(offset, [layout.batch]) if isinstance(offset, NamedArray) else offset
    window = values.count("sliding_window", mask.sliding_window, least=1)
    radius = values.count(
        "bidirectional_window", getattr(mask, "bidirectional_window", None), least=0
    )
    options = {"causal": mask.is_causal, "causal_offset": offset}
    if layer is None and (offset is None or (window, radius) == (None, None)):
        return options | {"window": window, "bidirectional_window": radius}
    # An offset does not move Levanter's windows, and whether a layer has one is known at run time.
    behind = min(n for n in (window and window - 1, radius, UNBOUNDED) if n is not None)
    ahead: Any = 0 if window else min(UNBOUNDED - 1, UNBOUNDED if radius is None else radius)
    queries = jnp.arange(q_len, dtype=jnp.int32)
    begins, ends = queries - behind, queries + 1 + ahead
    if layer is not None:
        assert layer.asked.window
        reach = jnp.where(
            getattr(layer.is_local, "array", layer.is_local), layer.asked.window, UNBOUNDED
        )
        begins, ends = jnp.maximum(begins, queries + 1 - reach), jnp.minimum(ends, queries + reach)
    return options | {"key_ranges": (begins, ends)}


def _stock_name(given: Mapping[str, Any]) -> str:
    chosen = given.get("attn_backend") or AttentionBackend.DEFAULT
    if not chosen == AttentionBackend.DEFAULT:  # noqa: SIM201  `==` raises for one of our backends
        return str(getattr(chosen, "value", chosen))
    if given.get("use_flash") is False:
        return "vanilla"
    return "default (jax_flash, or nvte where Transformer Engine works)"


def _input_dtype(query: jnp.dtype, attention_dtype: Any) -> jnp.dtype:
    """Every backend computes the softmax in float32, so asking for that needs no cast."""
    if attention_dtype is None:
        return query
    wanted = jax.dtypes.canonicalize_dtype(attention_dtype)
    return query if wanted == jnp.float32 and query.itemsize < 4 else wanted


def _segment_ids(ids: Sequence[NamedArray], layout: Layout) -> tuple[jax.Array, jax.Array]:
    q_ids, kv_ids = ids
    # The keys' ids often carry the name of the queries' position axis.
    renames = {
        old.name: new.name
        for old, new in zip(layout.q_positions, layout.kv_positions, strict=False)
        if kv_ids.has_axis(old.name)
    }
    return (
        to_plain(q_ids, [layout.batch, layout.q_positions]),
        to_plain(kv_ids.rename(renames), [layout.batch, layout.kv_positions]),
    )


def _spec(layout: Layout) -> PartitionSpec | None:
    """q's sharding under Haliax's axis mapping. On an Explicit mesh its type tells instead."""
    if not layouts.has_mapping():
        return None

    def of(dimension: Dimension) -> tuple[str, ...]:
        return layouts.mesh_axes(*(axis.name for axis in dimension))

    # Levanter maps `heads` by default and not `kv_head`, and names our output's heads `heads`.
    # Without the fallback, every tensor-parallel shard would compute every head.
    heads = of(layout.heads) or layouts.mesh_axes("heads")
    return PartitionSpec(of(layout.batch), of(layout.q_positions), heads)


def attend(stock: Any, *args: Any, **kwargs: Any) -> Any:
    @functools.wraps(stock)
    def with_layers(*args: Any, **kwargs: Any) -> Any:
        """If the call is handed back. Levanter takes only a window that is known at trace time."""
        bound = inspect.signature(stock).bind(*args, **kwargs)
        if not isinstance(layer := bound.arguments.get("mask"), LayerMask):
            return stock(*args, **kwargs)

        def under(mask: Any) -> Any:
            bound.arguments["mask"] = mask
            return stock(*bound.args, **bound.kwargs)

        assert layer.asked.window
        local = model_layers.with_window(layer.mask, layer.asked.window)
        is_local = getattr(layer.is_local, "array", layer.is_local)
        return jax.lax.cond(is_local, lambda: under(local), lambda: under(layer.mask))

    return route(translate, REQUIRED, with_layers, *args, **kwargs)

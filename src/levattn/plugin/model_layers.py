"""Brings what a model's config asks for to each layer's attention, scanned or not."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import equinox as eqx
import haliax as hax
import jax.numpy as jnp
from levanter.layers.attention import AttentionMask
from levanter.layers.rotary import DefaultRotaryEmbeddingsConfig

from levattn.objection import warn_once
from levattn.plugin import model_configs
from levattn.plugin.model_configs import Asked
from levattn.plugin.unknowns import UPGRADE

_paged_windows: ContextVar[list[int | None] | None] = ContextVar("paged_windows", default=None)
"""Of the paged calls that are still to come. Levanter's function has no such argument."""


class LayerMask(eqx.Module):
    """Stands in for the mask between a transformer and its attention."""

    mask: Any
    is_local: Any
    """Has the layer axis, so that Levanter's loop gives each layer its own entry."""
    asked: Asked = eqx.field(static=True)


def transformer(
    stock: Callable[..., Any], model: Any, x: Any, attn_mask: Any, **options: Any
) -> Any:
    asked = model_configs.asked_by(model.config)
    if asked.window and x.axis_size("position") <= asked.window:
        asked = asked._replace(window=None)
    if asked.window:
        _say_so(model.config, asked)
    if asked.window or asked.scale or asked.local_rope_theta:
        flags = jnp.array(asked.is_local or [False] * model.config.num_layers)
        attn_mask = LayerMask(attn_mask, hax.named(flags, model.config.Layers), asked)
    return stock(model, x, attn_mask, **options)


def attention(stock: Callable[..., Any], layer: Any, x: Any, mask: Any, **options: Any) -> Any:
    if not isinstance(mask, LayerMask):
        return stock(layer, x, mask, **options)
    asked, is_local, rope = mask.asked, mask.is_local, layer.rot_embs
    if asked.scale:
        config = dataclasses.replace(layer.config, scaling_factor=asked.scale)
        layer = dataclasses.replace(layer, config=config)
    if asked.local_rope_theta:
        local = DefaultRotaryEmbeddingsConfig(asked.local_rope_theta).build(layer.config.HeadSize)
        layer = dataclasses.replace(
            layer, rot_embs=lambda *x: hax.where(is_local, local(*x), rope(*x))
        )
    if asked.window is None:
        return stock(layer, x, mask.mask, **options)
    return stock(
        layer, x, with_window(mask.mask, asked.window) if all(asked.is_local) else mask, **options
    )


def with_window(mask: Any, window: int) -> AttentionMask:
    """Levanter's own window is causal, so a mask that is not gets one on both sides."""
    mask = mask if isinstance(mask, AttentionMask) else AttentionMask(explicit_mask=mask)
    name, size = (
        ("sliding_window", window) if mask.is_causal else ("bidirectional_window", window - 1)
    )
    own = getattr(mask, name)
    return dataclasses.replace(mask, **{name: size if own is None else min(own, size)})


def decode(
    stock: Callable[..., Any],
    model: Any,
    cache: Any,
    x: Any,
    batch: Any,
    *args: Any,
    **options: Any,
) -> Any:
    asked = model_configs.asked_by(model.config)
    if not asked.window or batch.page_indices.axis_size("page") * batch.page_size <= asked.window:
        return stock(model, cache, x, batch, *args, **options)
    _say_so(model.config, asked)
    with _expecting([asked.window if is_local else None for is_local in asked.is_local]):
        return stock(model, cache, x, batch, *args, **options)


def paged_decode(stock: Callable[..., Any], layer: Any, *args: Any, **options: Any) -> Any:
    window = layer.config.sliding_window if model_configs.applies() else None
    if window and (outer := _paged_windows.get()):
        window = min(window, outer.pop(0) or window)
    with _expecting([window]) if window else contextlib.nullcontext():
        return stock(layer, *args, **options)


def next_paged_window() -> int | None:
    return windows.pop(0) if (windows := _paged_windows.get()) else None


@contextlib.contextmanager
def _expecting(windows: Sequence[int | None]) -> Iterator[None]:
    token = _paged_windows.set(left := list(windows))
    try:
        yield
    finally:
        _paged_windows.reset(token)
    if left:
        raise RuntimeError(f"This Levanter release decodes its layers in a new way. Fix: {UPGRADE}")


def _say_so(config: Any, asked: Asked) -> None:
    warn_once(
        f"{sum(asked.is_local)} of the {len(asked.is_local)} layers of {type(config).__name__} get "
        f"their window of {asked.window}, as in Transformers. Stock Levanter ignores it. To go on "
        "with a run that was trained without it, see 0.2.0 in docs/changes.md"
    )

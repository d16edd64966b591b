"""The attention that a model's config asks for, as Transformers reads it. Levanter ignores some."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import draccus

from levattn import settings
from levattn.objection import warn_once
from levattn.request import AttentionBackend

_QWEN3_FULL_LAYERS = 28
"""Transformers' default for `max_window_layers`, which Levanter's Qwen3Config cannot set."""
_GEMMA_SCALAR = 256
"""The default of `query_pre_attn_scalar`. It suits the default head size, and no other."""


class HubWindow(int):
    """A `sliding_window` that knows its layers, for Levanter's configs have no field for them."""

    is_local: tuple[bool, ...]

    def __new__(cls, size: int, is_local: tuple[bool, ...]) -> Self:
        window = super().__new__(cls, size)
        window.is_local = is_local
        return window

    def __getnewargs__(self) -> Any:
        return int(self), self.is_local

    def __eq__(self, other: object) -> bool:  # configs key jit's cache
        return int(self) == other and getattr(other, "is_local", self.is_local) == self.is_local

    def __hash__(self) -> int:
        return int(self)


draccus.encode.register(HubWindow, lambda window, *_: int(window))


class Asked(NamedTuple):
    window: int | None = None
    is_local: tuple[bool, ...] = ()
    """For each layer, whether it has the window."""
    scale: float | None = None
    local_rope_theta: float | None = None


def applies() -> bool:
    """`attention_backend: levanter` leaves the models as they are."""
    wanted = settings.current().request
    return wanted is not None and wanted.backends != (AttentionBackend.LEVANTER,)


def asked_by(config: Any) -> Asked:
    if not applies():
        return Asked()
    window, kinds = getattr(config, "sliding_window", None), _kinds(config)
    is_local = tuple(_is_local(config, i) for i in range(config.num_layers)) if window else ()
    if window and not any(is_local) and getattr(config, "use_sliding_window", False):
        warn_once(
            f"use_sliding_window is set, but none of the {config.num_layers} layers has a window: "
            f"Transformers gives one from max_window_layers on, which is {_QWEN3_FULL_LAYERS} "
            "unless a checkpoint's config says otherwise"
        )
    scalar = getattr(config, "query_pre_attn_scalar", None) if "Gemma2Config" in kinds else None
    is_meant = scalar != _GEMMA_SCALAR or isinstance(window, HubWindow)
    return Asked(
        int(window) if window and any(is_local) else None,
        is_local,
        scalar**-0.5 if scalar and is_meant else None,
        config.rope_local_base_freq if "Gemma3Config" in kinds and any(is_local) else None,
    )


def _kinds(config: Any) -> set[str]:
    return {kind.__name__ for kind in type(config).__mro__}


def _is_local(config: Any, layer: int) -> bool:
    kinds, window = _kinds(config), config.sliding_window
    if isinstance(window, HubWindow):
        return window.is_local[layer % len(window.is_local)]
    if "Gemma3Config" in kinds:
        return (layer + 1) % (config.sliding_window_pattern or 1) != 0
    if "Gemma2Config" in kinds:
        return layer % 2 == 0
    if "Qwen3MoeConfig" in kinds:
        return config.use_sliding_window
    if "Qwen3Config" in kinds:
        return config.use_sliding_window and layer >= _QWEN3_FULL_LAYERS
    # Mixtral only inherits the field, and is exported with no window.
    return "MistralConfig" in kinds and "MixtralConfig" not in kinds


def from_hf_config(stock: Callable[..., Any], kind: type, hf_config: Any) -> Any:
    config, window = stock(kind, hf_config), getattr(hf_config, "sliding_window", None)
    if not (window and applies()):
        return config
    types = getattr(hf_config, "layer_types", None) or ["sliding_attention"]
    changes: Any = {
        "sliding_window": HubWindow(window, tuple(t == "sliding_attention" for t in types))
    }
    if "Gemma2Config" in _kinds(config) and "Gemma3Config" not in _kinds(config):
        changes["attn_logit_softcapping"] = hf_config.attn_logit_softcapping
    return dataclasses.replace(config, **changes)


def to_hf_config(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    if not applies():
        return stock(config, *args, **kwargs)
    asked, kinds = asked_by(config), _kinds(config)
    plain = {"sliding_window": config.sliding_window and int(config.sliding_window)}
    plain |= {"sliding_window_pattern": None} if "Gemma3Config" in kinds else {}  # or it raises
    exported = stock(dataclasses.replace(config, **plain), *args, **kwargs)
    if asked.window:
        exported.sliding_window = asked.window
    if asked.is_local and hasattr(exported, "layer_types"):
        exported.layer_types = [f"{'sliding' if x else 'full'}_attention" for x in asked.is_local]
    if asked.local_rope_theta:
        rope = {"rope_type": "default", "rope_theta": asked.local_rope_theta}
        exported.rope_parameters = exported.rope_parameters | {"sliding_attention": rope}
    if "Gemma2Config" in kinds and asked.scale is None:
        exported.query_pre_attn_scalar = config.attention_config().HeadSize.size
    return exported

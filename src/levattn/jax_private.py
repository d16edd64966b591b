"""Every private name of JAX that levattn uses. A JAX release may move any of them.

So each is looked up when it is needed, as an attribute of this module, and its loss takes down only
what needs it.
"""

import pkgutil
from typing import Any

import jax

NAMES = {
    "axis_environment": "jax._src.core:get_axis_env",
    "concrete_mesh": "jax._src.mesh:get_concrete_mesh",  # the public one raises under jit
    "distributed": "jax._src.distributed:global_state",  # has the ranks' key-value store
    "cudnn_attention": "jax._src.cudnn.fused_attention_stablehlo",  # the bare primitives
    "cudnn_version": "jax._src.cudnn.fused_attention_stablehlo:check_cudnn_version",
    "xla_client": "jax._src.lib:xla_client",  # every library registers its custom calls there
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"levattn needs {NAMES[name]}, which JAX {jax.__version__} does not have. "
            "Fix: upgrade levattn, or install an earlier JAX"
        ) from error


def vmapped_axes() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The mesh axes that the enclosing vmaps have taken: by `spmd_axis_name`, and Explicit ones."""
    try:
        axes = __getattr__("axis_environment")()
        named, explicit = axes.spmd_axis_names, axes.explicit_mesh_axis_names
    except (ImportError, AttributeError):  # a call under such a vmap then fails in `shard_map`
        return (), ()
    return tuple(sorted(map(str, named))), tuple(sorted(map(str, explicit)))

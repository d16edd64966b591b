"""Fast, exact attention for Levanter and for plain JAX arrays.

The exports load on first use, so importing the package imports neither JAX nor Levanter and
succeeds whatever is wrong with the install.
"""

import importlib
import sys

TYPE_CHECKING = False  # type checkers know the name, and importing `typing` slows start-up
if TYPE_CHECKING:
    from levattn.adapters.flax import flax_attention
    from levattn.adapters.jax_nn import dot_product_attention
    from levattn.api import attention, configure, enable, paged_attention
    from levattn.problem.result import merge
    from levattn.request import AttentionBackend
    from levattn.selection import BackendUnavailableError

__all__ = [
    "AttentionBackend",
    "BackendUnavailableError",
    "attention",
    "configure",
    "dot_product_attention",
    "enable",
    "flax_attention",
    "merge",
    "paged_attention",
]

_HOMES = {
    "AttentionBackend": "levattn.request",
    "BackendUnavailableError": "levattn.selection",
    "attention": "levattn.api",
    "configure": "levattn.api",
    "dot_product_attention": "levattn.adapters.jax_nn",
    "enable": "levattn.api",
    "flax_attention": "levattn.adapters.flax",
    "paged_attention": "levattn.api",
    "merge": "levattn.problem.result",
}

# First use may come in the middle of a trace. Adding to jit's cache key only then would make the
# traced function compile twice.
if hasattr(sys.modules.get("jax"), "make_user_context"):
    importlib.import_module("levattn.settings")


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'levattn' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

"""Fast, exact attention for Levanter and for plain JAX arrays.

The exports load on first use, so importing the package imports neither JAX nor Levanter and
succeeds whatever is wrong with the install.
"""

import importlib
import sys

TYPE_CHECKING = False  # type checkers know the name, and importing `typing` slows start-up
if TYPE_CHECKING:
    from levattn.adapters.flax import flax_attention as flax_attention
    from levattn.adapters.jax_nn import dot_product_attention as dot_product_attention
    from levattn.api import attention as attention
    from levattn.api import paged_attention as paged_attention
    from levattn.plugin.config import configure as configure
    from levattn.plugin.runs import enable as enable
    from levattn.problem.result import merge as merge
    from levattn.request import AttentionBackend as AttentionBackend
    from levattn.selection.decision import BackendUnavailableError as BackendUnavailableError

_HOMES = {
    "AttentionBackend": "levattn.request",
    "BackendUnavailableError": "levattn.selection.decision",
    "attention": "levattn.api",
    "configure": "levattn.plugin.config",
    "dot_product_attention": "levattn.adapters.jax_nn",
    "enable": "levattn.plugin.runs",
    "flax_attention": "levattn.adapters.flax",
    "paged_attention": "levattn.api",
    "merge": "levattn.problem.result",
}
__all__ = sorted(_HOMES)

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

"""Tells apart the broken states of Transformer Engine, which stock Levanter asks for."""

import ast
import importlib
import importlib.util
import inspect
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from unittest import mock

from levattn.cli.doctor import Finding
from levattn.objection import Objection, quote

_PACKAGE = "transformer_engine"
_EXTENSION = "transformer_engine_jax"
_INSTEAD = "set attention_backend: auto, which does not need it"
_REINSTALL = (
    f'{_INSTEAD}, or run `pip install --force-reinstall --no-build-isolation "{_PACKAGE}[jax]"`'
)


def check() -> Finding:
    """Imports it, which may abort the process."""
    if importlib.util.find_spec(_PACKAGE) is None:
        return Finding(_PACKAGE, "not installed; only stock Levanter would use it", "absent")

    from levattn import jax_private

    xla_client = jax_private.xla_client
    # XLA offers no list of a plugin's custom calls, so watch them being registered.
    register = xla_client.register_custom_call_target
    with mock.patch.object(xla_client, "register_custom_call_target", wraps=register) as spy:
        try:
            attention = importlib.import_module(f"{_PACKAGE}.jax.attention")
        except Exception as error:  # a bare StopIteration, among others
            return _failed_import(error)

    if not any(_is_cuda_attention(*call.args, **call.kwargs) for call in spy.call_args_list):
        reason = 'its first step would stop with "No registered implementation for custom call"'
        return _broken("unregistered", "registers no attention call for CUDA", reason)
    if mismatch := _mismatch(attention):
        return _broken("api_mismatch", "does not match Levanter's call", mismatch, _INSTEAD)
    return Finding(_PACKAGE, "loads and matches Levanter's call; its kernels were not run")


def _broken(state: str, summary: str, reason: str, fix: str = _REINSTALL) -> Finding:
    return Finding(_PACKAGE, summary, state, [str(Objection(reason, fix))])


def _failed_import(error: Exception) -> Finding:
    reason = f"importing it raised {quote(error)}"
    if "meta package" in str(error):
        return _broken("meta_package", "only the empty meta package is installed", reason)
    # The loader's errors name a library that is there. The others follow from one that is not.
    from_loader = isinstance(error, OSError | ImportError) and not isinstance(
        error, FileNotFoundError | ModuleNotFoundError
    )
    if from_loader or _has_extension():
        return _broken("unloadable", "installed, but does not load", reason)
    return _broken("no_jax_extension", "was built without its JAX extension", reason)


def _folders(package: str) -> list[Path]:
    spec = importlib.util.find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _has_extension() -> bool:
    """Releases have kept it inside the package and beside it."""
    inside = any(any(folder.rglob(f"{_EXTENSION}*.so")) for folder in _folders(_PACKAGE))
    return inside or importlib.util.find_spec(_EXTENSION) is not None


def _is_cuda_attention(
    name: str, _: object, platform: str = "cpu", *a: object, **k: object
) -> bool:
    return "fused_attn" in name and platform.lower() in ("cuda", "gpu")


def _mismatch(attention: ModuleType) -> str | None:
    """Binds each call that the installed Levanter makes into `attention` to its signature."""
    sources = [folder / "layers/attention.py" for folder in _folders("levanter")]
    nodes = [n for path in sources if path.exists() for n in ast.walk(ast.parse(path.read_bytes()))]
    imported = {
        alias.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module == attention.__name__
        for alias in node.names
    }
    if absent := sorted(name for name in imported if not hasattr(attention, name)):
        return f"Levanter imports {', '.join(absent)}, which it lacks"
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        path = ast.unparse(call.func)
        if path.split(".")[0] in imported:
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            try:
                inspect.signature(attrgetter(path)(attention)).bind(*call.args, **keywords)
            except (AttributeError, TypeError) as error:
                return f"Levanter's call of {path} would raise {quote(error)}"
    return None

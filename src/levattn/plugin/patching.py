"""The one mechanism by which a function of Levanter's is replaced."""

import ast
import functools
import hashlib
import importlib
import inspect
import pkgutil
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from levattn.objection import warn_once
from levattn.plugin.imports import after_import


@dataclass(frozen=True)
class Patch:
    target: str
    """As "module:function" or "module:Class.method"."""
    replacement: str
    """Likewise, within this package. It gets the stock function, then the call's arguments."""
    reason: str
    always: bool = False
    """Otherwise the stock function runs unless the settings ask for a backend."""
    written_for: str | None = None
    """For a replacement that only gains speed: the `fingerprint` of the code that it redoes."""
    redoes: tuple[str, ...] = ()
    """What counts as that code beside the target, in the same module."""
    otherwise: str | None = None
    """The replacement for other code. Without one, Levanter's stays."""

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


outcomes: dict[Patch, str] = {}
"""For each patch whose module has been imported: "applied", or why it was not."""

_patches: list[Patch] = []


@functools.cache
def fingerprint(patch: Patch) -> str:
    """Of the installed code. Comments and layout do not count."""
    try:
        names = [patch.target, *(f"{patch.module}:{name}" for name in patch.redoes)]
        texts = [textwrap.dedent(inspect.getsource(pkgutil.resolve_name(x))) for x in names]
    except (AttributeError, OSError, TypeError):  # gone, or shipped without its source
        return "unknown"
    return hashlib.sha256("".join(ast.unparse(ast.parse(x)) for x in texts).encode()).hexdigest()[
        :8
    ]


def mismatch(patch: Patch) -> str | None:
    if patch.written_for is None or patch.written_for == fingerprint(patch):
        return None
    instead = "a slower repair applies" if patch.otherwise else "Levanter's slower code stays"
    return f"its code is not what levattn's faster version was written for, so {instead}"


def apply(patches: Sequence[Patch]) -> None:
    """Each takes effect when its module is imported: now, if it already was."""
    # Adding the settings to jit's cache key in the middle of a trace would compile that twice.
    after_import("jax", lambda _: importlib.import_module("levattn.settings"))
    _patches.extend(patches)
    for name in dict.fromkeys(patch.module for patch in patches):
        after_import(name, _patch_module)


def _patch_module(module: ModuleType) -> None:
    name = getattr(getattr(module, "__spec__", None), "name", None)
    for patch in _patches:
        if patch.module == name:
            outcomes[patch] = _replace(patch, module)


def _replace(patch: Patch, module: ModuleType) -> str:
    *path, name = patch.target.partition(":")[2].split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        stock = inspect.getattr_static(owner, name)
    except AttributeError:
        return "not applied: this release does not have it"
    kind = type(stock) if isinstance(stock, classmethod | staticmethod) else None
    stock = stock.__func__ if kind else stock
    if not hasattr(stock, "levattn_stock"):
        stand_in = _stand_in(patch, stock)
        setattr(owner, name, kind(stand_in) if kind else stand_in)
        # Model files import functions by name. What Levanter itself imported is others' too.
        if not path and stock.__module__.startswith("levanter."):
            _rebind(stock, stand_in)
    return "applied"


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        for name in [name for name, value in list(names.items()) if value is old]:
            names[name] = new


def _stand_in(patch: Patch, stock: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def patched(*args: Any, **kwargs: Any) -> Any:
        from levattn import settings

        if patch.always:  # a run starts, maybe in a module that was run and never imported
            _patch_module(sys.modules["__main__"])
        elif settings.current().request is None:
            settings.warn_of_unstarted()
            return stock(*args, **kwargs)
        name: str | None = patch.replacement
        if why := mismatch(patch):
            warn_once(f"{patch.target}: {why}. Fix: upgrade levattn")
            if (name := patch.otherwise) is None:
                return stock(*args, **kwargs)
        try:
            replacement = pkgutil.resolve_name(f"{__package__}.{name}")
        except ImportError as error:
            if not patch.always:
                raise
            # A run without our keys must go on. One that has them stops on the unknown key.
            print(f"levattn: the plugin did not load: {error!r}", file=sys.stderr)
            return stock(*args, **kwargs)
        return replacement(stock, *args, **kwargs)

    patched.levattn_stock = stock  # type: ignore[attr-defined]
    return patched

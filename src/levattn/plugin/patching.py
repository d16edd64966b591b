"""The one mechanism by which a function of Levanter's is replaced."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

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

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]


outcomes: dict[Patch, str] = {}
"""For each patch whose module has been imported: "applied", or why it was not."""

_patches: list[Patch] = []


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
        stock = getattr(owner, name)
    except AttributeError:
        return "not applied: this release does not have it"
    if not hasattr(stock, "levattn_stock"):
        setattr(owner, name, stand_in := _stand_in(patch, stock))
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
        return pkgutil.resolve_name(f"{__package__}.{patch.replacement}")(stock, *args, **kwargs)

    patched.levattn_stock = stock  # type: ignore[attr-defined]
    return patched

"""Waits for a module to be imported."""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Calls `callback` with the module `name` once it has been imported: now, if it already was."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Watch(name, callback))
        return
    module = importlib.import_module(name)  # waits, if another thread is importing it
    if getattr(module.__spec__, "_initializing", False):
        _after_loading(module.__spec__, lambda: after_import(name, callback))
    else:
        callback(module)


def _after_loading(spec: Any, then: Callable[[], None]) -> None:
    """For a module whose own imports have led here, and which lacks most of its names so far.

    Its loader is already running. All that shows its end is importlib's flag on the spec.
    """
    plain = type(spec)

    def set_attribute(self: Any, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing" and not value:
            self.__class__ = plain
            then()

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})


@dataclass(eq=False)
class _Watch:
    """A finder that leaves the search to the others, and stands in for their loader."""

    awaited: str
    callback: Callable[[ModuleType], object]
    loader: Any = None

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self.awaited else ()
        for finder in others:
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, path, target):
                self.loader, spec.loader = spec.loader, self  # type: ignore[assignment]
                return spec
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        sys.meta_path.remove(self)
        self.callback(module)

"""The start-up hook, which `levattn.pth` runs in every Python process of the environment.

Levanter has no plugin interface, so this waits for `levanter.config` to be imported and only then
loads the plugin. It lives outside the package and imports only what the interpreter has already
loaded, so that a program which never uses Levanter pays nothing and cannot be broken by us.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` takes longer than the rest of this module
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

OFF_SWITCH = "LEVATTN_DISABLE"


def start() -> None:
    """Give Levanter's configs our keys when it is imported, unless the off switch is set."""
    if os.environ.get(OFF_SWITCH, "").strip().lower() in ("", "0", "false", "no", "off"):
        after_import("levanter.config", _add_config_keys)
        if os.environ.get("LEVATTN_BACKEND"):  # a program may parse no config
            after_import("levanter", _route)


def after_import(name: str, callback: "Callable[[], None]") -> None:
    """Call `callback` once the module `name` has been imported: now, if it already was."""
    if name in sys.modules:
        callback()
    elif not any(isinstance(f, _Watch) and f.wish == (name, callback) for f in sys.meta_path):
        sys.meta_path.insert(0, _Watch(name, callback))


def _add_config_keys() -> None:
    try:
        from levattn.plugin import config

        config.install()
    except Exception as error:
        # A run that does not use our keys must go on. One that does stops on the unknown key.
        print(
            f"levattn: the plugin did not load, so attention_backend is unknown: {error!r}. "
            f"Fix: reinstall levattn, or set {OFF_SWITCH}=1 to run without it",
            file=sys.stderr,
        )


def _route() -> None:
    from levattn import plugin
    from levattn.selection import agreement

    plugin.activate()
    agreement.join()


class _Watch:
    """A finder that leaves the search for one module to the others, and wraps its loader."""

    def __init__(self, name: str, callback: "Callable[[], None]") -> None:
        self.wish = (name, callback)

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self.wish[0]:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                loader: Any = _Loader(spec.loader, self)
                spec.loader = loader
                return spec
        return None

    def finish(self) -> None:
        sys.meta_path.remove(self)
        self.wish[1]()


class _Loader:
    """Stands in for a module's own loader until the module has run."""

    def __init__(self, loader: "Any", watch: _Watch) -> None:
        self._loader = loader
        self._watch = watch

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watch.finish()

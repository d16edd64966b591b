"""The start-up hook, which `levattn.pth` runs in every Python process of the environment.

Levanter has no plugin interface, so this waits for it to be imported and only then loads the
plugin. It lives outside the package and imports only what the interpreter has already loaded, so
that a program which never uses Levanter pays nothing and cannot be broken by us.
"""

import os
import sys

OFF_SWITCH = "LEVATTN_DISABLE"

is_active = False


def start() -> None:
    global is_active
    is_off = os.environ.get(OFF_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")
    if not (is_off or is_active):
        is_active = True
        sys.meta_path.insert(0, _Finder())
        if "levanter" in sys.modules:
            _load_plugin()


class _Finder:
    """Finds nothing. It is only there to see the search for Levanter."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "levanter":
            _load_plugin()


def _load_plugin() -> None:
    try:
        import levattn.plugin  # noqa: F401  importing it applies the patches
    except Exception as error:
        # A run that does not use our keys must go on. One that does stops on the unknown key.
        print(
            f"levattn: the plugin did not load, so attention_backend is unknown: {error!r}. "
            f"Fix: reinstall levattn, or set {OFF_SWITCH}=1 to run without it",
            file=sys.stderr,
        )

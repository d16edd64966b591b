"""Run a module with the plugin loaded, where Python does not read `levattn.pth`."""

import importlib.util
import runpy
import sys

import _levattn_hook

USAGE = (
    "usage: python -m levattn.launch MODULE [ARGUMENT ...]\n"
    "for example: python -m levattn.launch levanter.main.train_lm --config_path config.yaml"
)


def _exists(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def main() -> None:
    module = sys.argv[1] if len(sys.argv) > 1 else ""
    if module in ("-h", "--help"):
        print(USAGE)
        return
    if not module or module.startswith("-"):
        sys.exit(f"levattn.launch: the first argument must name a module\n{USAGE}")
    _levattn_hook.start()
    if not _exists(module):
        sys.exit(f"levattn.launch: there is no module named {module!r}\n{USAGE}")
    del sys.argv[0]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()

"""Copies of the install, broken on purpose, and processes that run on them."""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import levattn

MODULE_FILE = "_native" + importlib.machinery.EXTENSION_SUFFIXES[0]


def compiled_module():
    """The path of the installed one, or None."""
    spec = importlib.util.find_spec("levattn._native")
    return spec and Path(spec.origin)


def write(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def copy_without_module(folder):
    """Makes `folder` hold levattn's Python code, and returns the variables that put it first."""
    ignored = shutil.ignore_patterns("_native*", "__pycache__")
    shutil.copytree(Path(levattn.__file__).parent, folder / "levattn", ignore=ignored)
    # An editable install's finder would win over the path.
    finders = "[f for f in sys.meta_path if 'editable' not in type(f).__module__]"
    write(folder, {"sitecustomize.py": f"import sys\nsys.meta_path[:] = {finders}\n"})
    return first_on_path(folder)


def first_on_path(folder):
    rest = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), *rest]))}


def run(*arguments, env=None):
    """A variable that is None in `env` is unset."""
    variables = (
        os.environ | {"LEVATTN_DOCTOR_TIMEOUT": "200", "LEVATTN_SKIP_PROBE": None} | (env or {})
    )
    return subprocess.run(
        [sys.executable, *arguments],
        env={name: value for name, value in variables.items() if value is not None},
        capture_output=True,
        text=True,
    )


def python(program, env=None):
    result = run("-c", textwrap.dedent(program), env=env)
    assert result.returncode == 0, result.stderr
    return result

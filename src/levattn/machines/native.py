"""The compiled module, which may be absent or broken without harm to the rest."""

import functools
import importlib
import importlib.machinery
import importlib.util
import signal
import subprocess
import sys
from dataclasses import dataclass
from types import ModuleType

import jax

from levattn.objection import quote

_NAME = "levattn._native"


@dataclass(frozen=True, kw_only=True)
class Build:
    """What the compiled module was built with."""

    cuda: bool
    cudnn: bool = False
    """It has the route to cuDNN's graph API."""
    architectures: tuple[str, ...] = ()
    """Such as ("80", "90a")."""
    toolkit: str = ""
    """The CUDA toolkit's version, such as "13.0"."""
    ffi_version: tuple[int, int] = (0, 0)
    jaxlib: str = ""
    """The release whose FFI headers it was compiled against."""

    def __str__(self) -> str:
        targets = ", ".join(f"sm_{name}" for name in self.architectures)
        kernels = f"for {targets} with CUDA {self.toolkit}" if self.cuda else "without CUDA"
        return "built {}, on FFI {}.{} (jaxlib {})".format(kernels, *self.ffi_version, self.jaxlib)


@dataclass(frozen=True)
class LoadFailure:
    absent: bool
    """There is no such module, as opposed to one that does not load."""
    error: str


def module() -> ModuleType:
    """Raises if it does not load; `load` reports that as a value."""
    return importlib.import_module(_NAME)


@functools.cache
def load() -> Build | LoadFailure:
    try:
        _try_loading_elsewhere()
        info = module().build_info()
        return Build(**info | {"architectures": tuple(info["architectures"])})
    except Exception as error:  # a damaged extension can raise anything
        absent = isinstance(error, ModuleNotFoundError) and error.name == _NAME
        return LoadFailure(absent, quote(error))


def _try_loading_elsewhere() -> None:
    """Loading a truncated library kills the process, so let a bare interpreter go first."""
    spec = None if _NAME in sys.modules else importlib.util.find_spec(_NAME)
    if spec is None or not isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        return
    program = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    command = [sys.executable, "-I", "-S", "-c", program, str(spec.origin)]
    try:
        status = subprocess.run(command, capture_output=True).returncode
    except OSError:
        return  # no process can be started here, which says nothing about the module
    if status < 0:
        raise ImportError(f"loading {spec.origin} ends in {signal.Signals(-status).name}")


@functools.cache
def register() -> None:
    """Makes the module's handlers known to XLA. Only the first call does anything."""
    on_cpu = module().handlers("cpu")
    for name, handler in module().handlers("CUDA").items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
        on_cpu[name] = on_cpu["levattn_cpu_misplaced"]
    for name, handler in on_cpu.items():
        jax.ffi.register_ffi_target(name, handler, platform="cpu")

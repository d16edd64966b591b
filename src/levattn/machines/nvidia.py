"""The NVIDIA driver and its GPUs as the system sees them, whether or not JAX does."""

import ctypes
import subprocess
from dataclasses import dataclass

_TIMEOUT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class Driver:
    version: str
    """Such as "535.104.05"."""
    cuda: tuple[int, int] | None = None
    """The newest CUDA that it runs."""
    gpus: tuple[str, ...] = ()

    def __str__(self) -> str:
        limit = "" if self.cuda is None else " (CUDA {}.{})".format(*self.cuda)
        return f"driver {self.version}{limit}"


def driver() -> Driver | None:
    """None without a GPU that the driver can reach. Creates no CUDA context."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(
            query, text=True, stderr=subprocess.DEVNULL, timeout=_TIMEOUT_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    rows = [line.rsplit(",", 1) for line in listing.splitlines() if "," in line]
    if not rows:
        return None
    gpus = tuple(name.strip() for name, _ in rows)
    return Driver(version=rows[0][1].strip(), cuda=_newest_cuda(), gpus=gpus)


def _newest_cuda() -> tuple[int, int] | None:
    """Asks the library, since a forward-compatibility package lifts the driver's own limit."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)

"""The NVIDIA driver and its GPUs as the system sees them, whether or not JAX does."""

import ctypes
from dataclasses import dataclass

import pynvml


@dataclass(frozen=True, kw_only=True)
class Driver:
    version: str
    """Such as "535.104.05"."""
    cuda: tuple[int, int] | None = None
    """The newest CUDA that it runs."""
    gpus: tuple[str, ...] = ()
    oldest: tuple[int, int] | None = None
    """The lowest compute capability among them."""

    def __str__(self) -> str:
        limit = "" if self.cuda is None else " (CUDA {}.{})".format(*self.cuda)
        return f"driver {self.version}{limit}"


def driver() -> Driver | None:
    """None without a GPU that the driver can reach. Creates no CUDA context."""
    try:
        pynvml.nvmlInit()
        try:
            handles = [*map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))]
            oldest = min(map(pynvml.nvmlDeviceGetCudaComputeCapability, handles), default=None)
            gpus = tuple(map(pynvml.nvmlDeviceGetName, handles))
            version = pynvml.nvmlSystemGetDriverVersion()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return Driver(version=version, cuda=_newest_cuda(), gpus=gpus, oldest=oldest) if gpus else None


def _newest_cuda() -> tuple[int, int] | None:
    """Asks the library, since a forward-compatibility package lifts the driver's own limit."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)

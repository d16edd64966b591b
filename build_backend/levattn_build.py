"""scikit-build-core, with the build requirements that this machine needs for the GPU kernels."""

import ctypes
import os
import shutil
from typing import Any

from scikit_build_core import build

CUDNN_HEADERS = (
    "nvidia-cudnn-frontend==1.27.0",
    "nvidia-cudnn-jit-cu13==9.19.*",
    "nvidia-cuda-nvrtc==13.0.*",
)
_NVCC_PARTS = ("cuda-cccl", "cuda-crt", "cuda-nvcc", "cuda-runtime", "nvvm")
NVCC = tuple(f"nvidia-{part}==13.0.*" for part in _NVCC_PARTS)
"""They must be of one release."""


def gpu_requirements(switch: str, has_nvcc: bool, has_driver: bool) -> list[str]:
    """`switch` is LEVATTN_CUDA. CMake takes the wheels' nvcc if it finds no other."""
    switch = switch.strip().upper()
    if switch == "OFF" or not (has_nvcc or has_driver or switch == "WHEELS"):
        return []
    return [*CUDNN_HEADERS, *(NVCC if switch == "WHEELS" or not has_nvcc else ())]


def _for_this_machine() -> list[str]:
    try:
        has_driver = bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        has_driver = False
    has_nvcc = bool(shutil.which(os.environ.get("CUDACXX", "nvcc")))
    return gpu_requirements(os.environ.get("LEVATTN_CUDA", ""), has_nvcc, has_driver)


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_for_this_machine()]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build.get_requires_for_build_editable(config_settings), *_for_this_machine()]


def __getattr__(hook: str) -> Any:
    return getattr(build, hook)


if __name__ == "__main__":  # for a build without isolation
    print(*_for_this_machine())

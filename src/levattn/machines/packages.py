"""The pip commands that mend an install. Each pins JAX, as a newer one may not suit Levanter."""

import jax

from levattn.machines.nvidia import Driver


def cuda_major(driver: Driver | None, plugin: str | None) -> int:
    """That of the installed plugin, unless the driver cannot run it or it has dropped the card."""
    is_old = driver and ((driver.cuda or (13,)) < (13,) or (driver.oldest or (7, 5)) < (7, 5))
    return 12 if is_old or plugin == "jax_cuda12_plugin" else 13


def install_jax(major: int | None, version: str = jax.__version__) -> str:
    extra = f"[cuda{major}]" if major else ""
    return f'pip install "jax{extra}=={version}"'


def upgrade_cudnn(major: int) -> str:
    nvrtc = "nvidia-cuda-nvrtc-cu12" if major == 12 else f'"nvidia-cuda-nvrtc=={major}.*"'
    return f"{install_jax(major)} --upgrade nvidia-cudnn-cu{major} {nvrtc}"

"""Finds out what is here. No other module looks at the device or the install."""

import functools
import importlib.util
import os
import re
from pathlib import Path

import jax
import jaxlib

from levattn import jax_private
from levattn.machines import native, nvidia, packages
from levattn.machines.environment import Environment
from levattn.objection import Objection

_DETERMINISM_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
_ON_THE_CPU = "JAX runs on the CPU, not on this machine's {}, because"


def current() -> Environment:
    """That of JAX's default device.

    It starts JAX's backend, so call it at trace time, after `jax.distributed.initialize`.
    """
    return _detect(_default_platform())


def holding(x: jax.Array) -> Environment:
    """That of the device on which work on `x` runs, as far as its type or its mesh shows."""
    if not isinstance(x, jax.core.Tracer) and x.committed:
        platform = next(iter(x.devices())).platform
    else:
        mesh = jax.typeof(x).sharding.mesh
        device = (jax.sharding.get_abstract_mesh() if mesh.empty else mesh).abstract_device
        platform = device and device.platform
    return current() if platform in (None, _default_platform()) else _detect(platform)


def _default_platform() -> str:
    chosen = jax.config.jax_default_device
    return getattr(chosen, "platform", chosen) or jax.default_backend()


@functools.cache
def _detect(backend: str) -> Environment:
    device = jax.local_devices(backend=backend)[0]
    platform = device.platform
    if platform == "gpu":
        platform = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    cuda = platform == "cuda"
    driver = nvidia.driver()
    unused = driver if jax.default_backend() == "cpu" else None
    hidden = _hidden_gpu(unused) if unused else None
    return Environment(
        platform=platform,
        device_kind=device.device_kind,
        compute_capability=_compute_capability(device.compute_capability) if cuda else None,
        driver=driver,
        idle_gpu=_idle_gpu(unused) if unused and not hidden else None,
        hidden_gpu=hidden,
        cuda_major=packages.cuda_major(driver, cuda_plugin()),
        cudnn_version=_cudnn_version() if cuda else None,
        build=native.load(),
        jaxlib=jaxlib.__version__,
        ffi_version=_ffi_version(),
        xla_deterministic=xla_flags_ask_for_determinism(),
        gpu_kernel=os.environ.get("LEVATTN_GPU_KERNEL", "").strip().lower(),
        has_cute=has_cute(),
    )


def has_cute() -> bool:
    return all(map(importlib.util.find_spec, ("cutlass", "cuda", "flash_attn")))


def xla_flags_ask_for_determinism() -> bool:
    text = os.environ.get("XLA_FLAGS", "").strip()
    if text and not text.startswith("-"):  # XLA then takes it for the name of a file of flags
        text = Path(text).read_text()
    flags = dict(re.findall(r"""--(\w+)(?:=["']?(\w*))?""", text))
    return any(flags.get(name, "false").lower() in ("", "true", "1") for name in _DETERMINISM_FLAGS)


def cuda_plugin() -> str | None:
    """The module of JAX's CUDA plugin, if one is installed."""
    names = ("jax_cuda13_plugin", "jax_cuda12_plugin")
    return next((name for name in names if importlib.util.find_spec(name)), None)


def _hidden_gpu(driver: nvidia.Driver) -> Objection | None:
    situation = _ON_THE_CPU.format(driver.gpus[0])
    platforms = jax.config.jax_platforms
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if platforms and platforms.split(",")[0] == "cpu":
        return Objection(f"{situation} JAX_PLATFORMS is {platforms!r}", "unset JAX_PLATFORMS")
    if visible in ("", "-1"):
        reason = f"{situation} CUDA_VISIBLE_DEVICES is {visible!r}"
        return Objection(reason, "unset CUDA_VISIBLE_DEVICES")
    return None


def _idle_gpu(driver: nvidia.Driver) -> Objection:
    situation = _ON_THE_CPU.format(driver.gpus[0])
    install = packages.install_jax(packages.cuda_major(driver, cuda_plugin()))
    if cuda_plugin() is None:
        return Objection(f"{situation} JAX's CUDA plugin is not installed", install)
    return Objection(
        f"{situation} JAX's CUDA plugin did not start with {driver}",
        f"run `{install}`, and read the error that JAX logged at start-up",
    )


def _ffi_version() -> tuple[int, int] | None:
    """jaxlib states it only in the headers that it ships."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
        major, minor = re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)
    except (OSError, ValueError):
        return None
    return int(major), int(minor)


def _compute_capability(text: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


def _cudnn_version() -> int | None:
    try:
        return jax_private.cudnn_version() or None
    except (ImportError, RuntimeError):
        return None

"""What is here: the device and the install. No other module probes either."""

import functools
import os
import re
from dataclasses import dataclass

import jax
import jaxlib

from levattn import native
from levattn.native import Build, LoadFailure

_DETERMINISM_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Plain data, so a test or a tool can describe a machine that it is not running on."""

    platform: str
    """One of "cuda", "rocm", "tpu" and "cpu", or another plugin's name."""
    device_kind: str
    compute_capability: tuple[int, int] | None = None
    cudnn_version: int | None = None
    """As cuDNN counts: 91900 is 9.19.0. None when JAX cannot load it."""
    build: Build | LoadFailure
    jaxlib: str = ""
    xla_deterministic: bool = False
    """XLA's flags ask for determinism."""

    @property
    def device(self) -> str:
        """As messages name it: "NVIDIA H100 (sm_90)"."""
        if self.compute_capability is None:
            return self.device_kind
        major, minor = self.compute_capability
        return f"{self.device_kind} (sm_{major}{minor})"


@functools.cache
def current() -> Environment:
    """Starts JAX's backend, so call it at trace time, after `jax.distributed.initialize`."""
    device = jax.local_devices()[0]
    platform = device.platform
    if platform == "gpu":
        platform = "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
    cuda = platform == "cuda"
    return Environment(
        platform=platform,
        device_kind=device.device_kind,
        compute_capability=_compute_capability(device.compute_capability) if cuda else None,
        cudnn_version=_cudnn_version() if cuda else None,
        build=native.load(),
        jaxlib=jaxlib.__version__,
        xla_deterministic=xla_flags_ask_for_determinism(),
    )


def xla_flags_ask_for_determinism() -> bool:
    flags = dict(re.findall(r"--(\w+)(?:=(\S*))?", os.environ.get("XLA_FLAGS", "")))
    return any(flags.get(name, "false").lower() in ("", "true", "1") for name in _DETERMINISM_FLAGS)


def _compute_capability(text: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", text)[:2]
    return int(major), int(minor)


def _cudnn_version() -> int | None:
    try:
        from jax._src.cudnn.fused_attention_stablehlo import check_cudnn_version

        return check_cudnn_version() or None
    except (ImportError, RuntimeError):
        return None

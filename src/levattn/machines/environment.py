"""The record of a machine: its device and its install."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from levattn.machines import nvidia
from levattn.machines.native import Build, LoadFailure
from levattn.objection import Objection


@dataclass(frozen=True, kw_only=True)
class Environment:
    """Plain data, so a test or a tool can describe a machine that it is not running on."""

    platform: str
    """One of "cuda", "rocm", "tpu" and "cpu", or another plugin's name."""
    device_kind: str
    compute_capability: tuple[int, int] | None = None
    driver: nvidia.Driver | None = None
    idle_gpu: Objection | None = None
    """Why JAX runs on the CPU although the machine has an NVIDIA GPU, unasked."""
    hidden_gpu: Objection | None = None
    """The setting with which the user keeps JAX off the machine's NVIDIA GPU."""
    cuda_major: int = 13
    """Of the CUDA packages that suit this driver and install."""
    cudnn_version: int | None = None
    """As cuDNN counts: 91900 is 9.19.0. None when JAX cannot load it."""
    build: Build | LoadFailure
    jaxlib: str = ""
    ffi_version: tuple[int, int] | None = None
    """The installed jaxlib's."""
    xla_deterministic: bool = False
    """XLA's flags ask for determinism."""
    gpu_kernel: str = ""
    """The value of LEVATTN_GPU_KERNEL, which overrides the choice among flash's GPU kernels."""
    has_cute: bool = False
    """The packages that Levanter's CuTe kernels need are installed."""
    failed_probes: tuple[tuple[str, str, str], ...] = ()
    """The type of problem, the implementation and the error of each probe that is known to fail."""

    @property
    def device(self) -> str:
        """As messages name it: "NVIDIA H100 (sm_90)"."""
        if self.compute_capability is None:
            return self.device_kind
        major, minor = self.compute_capability
        return f"{self.device_kind} (sm_{major}{minor})"

    @property
    def is_tested(self) -> bool:
        """Whether we have run and timed our backends on this kind of device."""
        return self.platform == "cpu" or self.compute_capability == (9, 0)

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @staticmethod
    def from_json(text: str) -> "Environment":
        fields = json.loads(
            text, object_hook=lambda found: {n: _frozen(x) for n, x in found.items()}
        )
        records: dict[str, Any] = {
            "driver": nvidia.Driver,
            "idle_gpu": Objection,
            "hidden_gpu": Objection,
            "build": LoadFailure if "error" in fields["build"] else Build,
        }
        fields |= {name: kind(**fields[name]) for name, kind in records.items() if fields[name]}
        return Environment(**fields)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def cudnn_release(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"

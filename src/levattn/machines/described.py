"""Common machines with a sound install, for asking the selector about hardware that is not here."""

from levattn.machines.environment import Environment
from levattn.machines.native import Build
from levattn.machines.nvidia import Driver

DEFAULT_BUILD = Build(cuda=True, cudnn=True, architectures=("80", "90a"), toolkit="13.0")


def gpu(kind: str, capability: tuple[int, int]) -> Environment:
    return Environment(
        platform="cuda",
        device_kind=kind,
        compute_capability=capability,
        driver=Driver(version="580.65.06", cuda=(13, 0), gpus=(kind,), oldest=capability),
        cuda_major=13 if capability >= (7, 5) else 12,
        cudnn_version=91900,
        build=DEFAULT_BUILD,
    )


MACHINES = {
    "v100": gpu("NVIDIA V100", (7, 0)),
    "t4": gpu("NVIDIA T4", (7, 5)),
    "a100": gpu("NVIDIA A100", (8, 0)),
    "l4": gpu("NVIDIA L4", (8, 9)),
    "l40s": gpu("NVIDIA L40S", (8, 9)),
    "rtx4090": gpu("NVIDIA RTX 4090", (8, 9)),
    "h100": gpu("NVIDIA H100", (9, 0)),
    "h200": gpu("NVIDIA H200", (9, 0)),
    "gh200": gpu("NVIDIA GH200", (9, 0)),
    "b200": gpu("NVIDIA B200", (10, 0)),
    "gb200": gpu("NVIDIA GB200", (10, 0)),
    "rtx5090": gpu("NVIDIA RTX 5090", (12, 0)),
    "tpu": Environment(platform="tpu", device_kind="TPU", build=Build(cuda=False)),
    "cpu": Environment(platform="cpu", device_kind="cpu", build=Build(cuda=False)),
}

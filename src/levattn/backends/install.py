"""Objections to the state of the install, which hold whatever the call is."""

import re
from collections.abc import Iterator

from levattn.environment import Environment
from levattn.native import Build
from levattn.objection import Objection
from levattn.request import AttentionBackend

REBUILD = (
    "in levattn's source, with nvcc on PATH, run "
    "`LEVATTN_CUDA=ON pip install --force-reinstall --no-deps .`"
)
UPGRADE_CUDNN = (
    'pip install --upgrade "jax[cuda13]" nvidia-cudnn-cu13 nvidia-cuda-nvrtc, '
    "and take any other cuDNN off LD_LIBRARY_PATH"
)

_UNREGISTERED = ("No registered implementation", "No FFI handler registered")
"""How XLA has worded it, in different releases."""


def objections(backend: AttentionBackend, environment: Environment) -> list[Objection]:
    found = list(_failed_probe(backend, environment))
    if backend is AttentionBackend.FLASH and isinstance(environment.build, Build):
        found += _ffi_version(environment.build, environment)
        if environment.platform == "cuda" and environment.build.cuda:
            found += _gpu_code(environment.build, environment)
    return found


def _failed_probe(backend: AttentionBackend, environment: Environment) -> Iterator[Objection]:
    error = dict(environment.failed_probes).get(backend)
    if error is None:
        return
    fix = REBUILD if backend is AttentionBackend.FLASH else UPGRADE_CUDNN
    if any(words in error for words in _UNREGISTERED):
        platform = environment.platform
        yield Objection(f"its custom call is not registered for {platform} ({error})", fix)
    else:
        yield Objection(f"failed a small forward and backward probe ({error})", fix)


def _ffi_version(build: Build, environment: Environment) -> Iterator[Objection]:
    if environment.ffi_version is not None and build.ffi_version > environment.ffi_version:
        built, installed = (
            "{}.{}".format(*v) for v in (build.ffi_version, environment.ffi_version)
        )
        yield Objection(
            f"the compiled module needs FFI version {built} (jaxlib {build.jaxlib}), "
            f"but jaxlib {environment.jaxlib} has {installed}",
            f'pip install "jax>={build.jaxlib}", or {REBUILD}',
        )


def _gpu_code(build: Build, environment: Environment) -> Iterator[Objection]:
    driver, capability = environment.driver, environment.compute_capability
    built = ", ".join(f"sm_{name}" for name in build.architectures)
    facts = (
        f"built for {built} with CUDA {build.toolkit}, "
        f"run on {environment.device} with {driver or 'an unknown driver'}"
    )
    if capability and not any(_runs_on(name, capability) for name in build.architectures):
        yield Objection(
            f"the compiled module has no code for this GPU: {facts}",
            f"if flash supports this GPU, {REBUILD}",
        )
    # Any driver of a major CUDA version runs the compiled code of all that version's toolkits.
    if driver and driver.cuda and driver.cuda[0] < int(build.toolkit.split(".")[0]):
        yield Objection(
            f"the compiled module needs a newer driver: {facts}",
            f"upgrade the driver, or with a CUDA {driver.cuda[0]} toolkit: {REBUILD}",
        )


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Code for "90a" runs on that GPU alone; that for "80", on later ones too."""
    target = divmod(int(re.split(r"\D", architecture)[0]), 10)
    return target == capability if architecture.endswith("a") else target <= capability

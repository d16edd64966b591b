"""Objections to the state of the install, which hold whatever the call is."""

import re
from collections.abc import Iterator

from packaging.version import Version

from levattn.backends.contract import Implementation
from levattn.backends.limits import AMPERE, USE_NEWER_GPU
from levattn.machines import packages
from levattn.machines.environment import Environment
from levattn.machines.native import Build, LoadFailure
from levattn.objection import Objection

_REINSTALL = "pip install --force-reinstall --no-deps ."
_REBUILD = "in levattn's source, with nvcc on PATH, run `{}LEVATTN_CUDA=ON " + _REINSTALL + "`"
REBUILD = _REBUILD.format("")

_UNREGISTERED = ("No registered implementation", "No FFI handler registered")
"""How XLA has worded it, in different releases."""


def rebuild(environment: Environment) -> str:
    """The fix for a bad build. A machine with no NVIDIA GPU needs no nvcc."""
    has_gpu = environment.platform == "cuda" or environment.driver is not None
    return REBUILD if has_gpu else f"in levattn's source, run `{_REINSTALL}`"


def upgrade_cudnn(environment: Environment) -> str:
    command = packages.upgrade_cudnn(environment.cuda_major)
    return f"run `{command}`, and take any other cuDNN off LD_LIBRARY_PATH"


def load_failure(environment: Environment) -> Iterator[Objection]:
    if isinstance(build := environment.build, LoadFailure):
        state = "is not installed" if build.absent else f"does not load ({build.error})"
        yield Objection(f"the compiled module levattn._native {state}", rebuild(environment))


def unsuited_build(environment: Environment) -> Iterator[Objection]:
    if isinstance(build := environment.build, Build):
        yield from _ffi_version(build, environment)
        if environment.platform == "cuda" and build.cuda:
            yield from _gpu_code(build, environment)


def is_broken(machine: Environment) -> bool:
    """Whether a GPU loses a kernel to the install, and not to the call."""
    has_kernels = isinstance(machine.build, Build) and machine.build.cuda
    return not has_kernels or bool(machine.failed_probes or [*unsuited_build(machine)])


def failed_probe(implementation: Implementation, error: str, machine: Environment) -> Objection:
    assert implementation.repair
    name, fix = implementation.name, implementation.repair(machine)
    if any(words in error for words in _UNREGISTERED):
        return Objection(f"its custom call is not registered for {machine.platform} ({error})", fix)
    which = "" if name == implementation.backend else f"its {name} kernel "
    return Objection(f"{which}failed its probe, a small call like this one ({error})", fix)


def _ffi_version(build: Build, environment: Environment) -> Iterator[Objection]:
    if environment.ffi_version is not None and build.ffi_version > environment.ffi_version:
        major = environment.cuda_major if environment.platform == "cuda" else None
        built, installed = (
            "{}.{}".format(*v) for v in (build.ffi_version, environment.ffi_version)
        )
        yield Objection(
            f"the compiled module needs FFI version {built} (jaxlib {build.jaxlib}), "
            f"but jaxlib {environment.jaxlib} has {installed}",
            f"run `{packages.install_jax(major, build.jaxlib)}`, or {rebuild(environment)}",
        )


def _gpu_code(build: Build, environment: Environment) -> Iterator[Objection]:
    driver, capability = environment.driver, environment.compute_capability
    built = ", ".join(f"sm_{name}" for name in build.architectures)
    facts = (
        f"built for {built} with CUDA {build.toolkit}, "
        f"run on {environment.device} with {driver or 'an unknown driver'}"
    )
    if capability and not any(_runs_on(name, capability) for name in build.architectures):
        fix = _rebuild_for(capability) if capability >= AMPERE else USE_NEWER_GPU
        yield Objection(f"the compiled module was not built for this GPU: {facts}", fix)
    if driver is None or driver.cuda is None:
        return
    # A driver runs the machine code of every toolkit of its major version, but no newer PTX.
    toolkit = Version(build.toolkit).release[:2]
    if driver.cuda[0] < toolkit[0]:
        yield Objection(
            f"the compiled module needs a newer driver: {facts}",
            f"upgrade the driver, or with a CUDA {driver.cuda[0]} toolkit: {REBUILD}",
        )
    elif driver.cuda < toolkit and capability and _needs_ptx(build, capability):
        yield Objection(
            f"the compiled module has only PTX for this GPU, which needs a newer driver: {facts}",
            f"upgrade the driver, or {_rebuild_for(capability)}",
        )


def _rebuild_for(capability: tuple[int, int]) -> str:
    name = "90a" if capability == (9, 0) else "{}{}".format(*capability)
    return _REBUILD.format(f"LEVATTN_CUDA_ARCHITECTURES={name} ")


def _needs_ptx(build: Build, capability: tuple[int, int]) -> bool:
    """Machine code runs only within its own generation."""
    majors = {_target(name)[0] for name in build.architectures if _runs_on(name, capability)}
    return bool(majors) and capability[0] not in majors


def _target(architecture: str) -> tuple[int, int]:
    return divmod(int(re.split(r"\D", architecture)[0]), 10)


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """Code for "90a" runs on that GPU alone; that for "80", on later ones too."""
    target = _target(architecture)
    return target == capability if architecture.endswith("a") else target <= capability

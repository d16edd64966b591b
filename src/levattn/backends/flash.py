"""Our compiled flash attention kernel."""

from collections.abc import Iterator

import jax

from levattn.backends import checks
from levattn.environment import Environment
from levattn.native import LoadFailure
from levattn.objection import Objection
from levattn.operands import Operands
from levattn.problem import Problem

_MAX_SIZE = 256
_HOPPER = (9, 0)
_ARCHITECTURE = "90a"
_REBUILD = "with nvcc on PATH, run `pip install --force-reinstall --no-deps .` in levattn's source"


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    return [
        *checks.nvidia_gpu(environment),
        *_hopper(environment),
        *_build(environment),
        *checks.sixteen_bits(problem),
        *checks.sizes_up_to(_MAX_SIZE, problem),
        *_dense_operands(problem),
    ]


def attend(problem: Problem, operands: Operands) -> jax.Array:
    raise NotImplementedError("The flash kernel is not written yet.")


def _hopper(environment: Environment) -> Iterator[Objection]:
    if environment.platform == "cuda" and environment.compute_capability != _HOPPER:
        yield Objection(
            f"needs a Hopper GPU (sm_90), got {environment.device}",
            f"run on an H100 or H200, or {checks.USE_AUTO}",
        )


def _build(environment: Environment) -> Iterator[Objection]:
    if environment.platform != "cuda":
        return  # rebuilding would not help
    build = environment.build
    if isinstance(build, LoadFailure):
        state = "is not installed" if build.absent else f"does not load ({build.error})"
        yield Objection(f"the compiled module levattn._native {state}", _REBUILD)
    elif not build.cuda:
        yield Objection("the compiled module was built without CUDA", _REBUILD)
    elif _ARCHITECTURE not in build.architectures:
        built = ", ".join(f"sm_{name}" for name in build.architectures)
        yield Objection(
            f"the compiled module was built for {built} with CUDA {build.toolkit}, "
            f"not for sm_{_ARCHITECTURE}",
            _REBUILD,
        )


def _dense_operands(problem: Problem) -> Iterator[Objection]:
    if problem.has_mask:
        yield Objection(
            "takes no explicit mask, got one",
            f"express it with causal, a window or segment ids, or {checks.USE_AUTO}",
        )
    if problem.has_bias:
        yield Objection("takes no bias, got one", checks.USE_AUTO)

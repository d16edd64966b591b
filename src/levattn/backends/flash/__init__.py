"""Our compiled flash attention kernel."""

from collections.abc import Iterator

import jax

from levattn.backends import limits as checks
from levattn.backends.flash import call as flash_call
from levattn.backends.flash import cpu as flash_cpu
from levattn.backends.install import REBUILD, load_failure
from levattn.machines.environment import Environment
from levattn.machines.native import Build
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.operands import Operands

_MAX_SIZE = 256


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    if environment.platform == "cpu":
        return flash_cpu.objections(problem, environment)
    return [
        *checks.nvidia_gpu(environment),
        *checks.ampere_or_later(environment),
        *_kernel(environment),
        *_build(environment),
        *checks.sixteen_bits(problem),
        *checks.sizes_up_to(_MAX_SIZE, problem),
        *_dense_operands(problem),
    ]


def attend(problem: Problem, operands: Operands) -> jax.Array:
    return flash_call.attend(problem, operands)


def _kernel(environment: Environment) -> Iterator[Objection]:
    if environment.platform != "cuda":
        return
    wanted = environment.gpu_kernel
    if wanted not in ("", "auto", "ampere", "hopper"):
        yield Objection(f"LEVATTN_GPU_KERNEL is {wanted!r}", "set it to auto, ampere or hopper")
    elif wanted == "hopper" and flash_call.kernel(environment) != "hopper":
        yield Objection(
            f"LEVATTN_GPU_KERNEL is 'hopper', which needs an sm_90 GPU and a build for sm_90a, "
            f"got {environment.device}",
            "unset LEVATTN_GPU_KERNEL",
        )


def _build(environment: Environment) -> Iterator[Objection]:
    if environment.platform != "cuda":
        return  # rebuilding would not help
    yield from load_failure(environment)
    if isinstance(environment.build, Build) and not environment.build.cuda:
        yield Objection("the compiled module was built without CUDA", REBUILD)


def _dense_operands(problem: Problem) -> Iterator[Objection]:
    if problem.has_mask:
        yield Objection(
            "takes no explicit mask, got one",
            f"express it with causal, a window or segment ids, or {checks.USE_AUTO}",
        )
    if problem.has_bias:
        yield Objection("takes no bias, got one", checks.USE_AUTO)

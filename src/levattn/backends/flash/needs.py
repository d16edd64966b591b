"""What the kernels need of a machine and of a call's arithmetic, for either operation."""

from collections.abc import Iterator

import jax

from levattn.backends import limits
from levattn.backends.flash import families
from levattn.backends.install import REBUILD, load_failure, unsuited_build
from levattn.machines.environment import Environment
from levattn.machines.native import Build
from levattn.objection import Objection


def objections(
    family: families.Family, machine: Environment, dtype: str, precision: object
) -> list[Objection]:
    """`dtype` is that of the products."""
    return [
        *(_gpu(family, machine) if family.on_gpu else _cpu(machine)),
        *_arithmetic(family, dtype, precision),
        *unsuited_build(machine),
    ]


def _cpu(machine: Environment) -> Iterator[Objection]:
    if machine.idle_gpu:  # whoever has a GPU and asks for flash does not mean to train on the CPU
        yield machine.idle_gpu
    yield from load_failure(machine)


def _gpu(family: families.Family, machine: Environment) -> Iterator[Objection]:
    if unfit := [*limits.nvidia_gpu(machine)]:
        yield from unfit
        return  # rebuilding would not help
    wanted = machine.gpu_kernel
    if wanted not in ("", "auto", *(each.name for each in families.GPU)):
        yield Objection(f"LEVATTN_GPU_KERNEL is {wanted!r}", "set it to auto, ampere or hopper")
    elif wanted not in ("", "auto", family.name):
        yield Objection(
            f"LEVATTN_GPU_KERNEL is {wanted!r}, which needs an sm_90 GPU and a build for sm_90a, "
            f"got {machine.device}",
            "unset LEVATTN_GPU_KERNEL",
        )
    yield from load_failure(machine)
    if isinstance(machine.build, Build) and not machine.build.cuda:
        yield Objection("the compiled module was built without CUDA", REBUILD)


def _arithmetic(family: families.Family, dtype: str, precision: object) -> Iterator[Objection]:
    if dtype == "float64":
        yield Objection("needs float32, bfloat16 or float16, got float64", "cast q to float32")
    elif dtype not in family.dtypes and not _tf32_suffices(precision):
        yield Objection(
            f"has float32 products only as precise as TF32, got precision {precision}",
            "leave precision and jax_default_matmul_precision unset",
        )


def _tf32_suffices(precision: object) -> bool:
    """On a GPU, JAX's "default" and "high" both mean TF32."""
    if isinstance(precision, tuple) and not isinstance(precision, jax.lax.DotAlgorithm):
        return all(map(_tf32_suffices, precision))
    if precision in (None, "TF32_TF32_F32", jax.lax.DotAlgorithmPreset.TF32_TF32_F32):
        return True
    try:
        return jax.lax.Precision(precision) != jax.lax.Precision.HIGHEST
    except ValueError:  # another algorithm
        return False

"""Objections that more than one backend raises."""

from collections.abc import Iterator

from levattn.machines.environment import Environment
from levattn.objection import Objection
from levattn.problem import Problem

USE_AUTO = "use attention_backend: auto or reference"
"""The fix when nothing but another backend will do."""
USE_NEWER_GPU = f"run on an A100 or a later GPU, or {USE_AUTO}"

AMPERE = (8, 0)


def nvidia_gpu(environment: Environment) -> Iterator[Objection]:
    if unused := environment.idle_gpu or environment.hidden_gpu:
        yield unused
    elif environment.platform != "cuda":
        yield Objection(
            f"needs an NVIDIA GPU, got platform {environment.platform}",
            'run on one, with JAX\'s CUDA plugin (pip install "jax[cuda13]")',
        )


def ampere_or_later(environment: Environment) -> Iterator[Objection]:
    if (environment.compute_capability or AMPERE) < AMPERE:
        yield Objection(f"needs sm_80 or later, got {environment.device}", USE_NEWER_GPU)


def sixteen_bits(problem: Problem) -> Iterator[Objection]:
    if problem.dtype not in ("bfloat16", "float16"):
        yield Objection(
            f"needs bfloat16 or float16, got {problem.dtype}",
            "set trainer.mp to p=f32,c=bfloat16",
        )


def sizes_up_to(limit: int, problem: Problem) -> Iterator[Objection]:
    for name, size in (("head size", problem.head_size), ("value size", problem.value_size)):
        if size > limit:
            yield Objection(
                f"needs a {name} of at most {limit}, got {size}",
                f"use more and smaller heads, or {USE_AUTO}",
            )

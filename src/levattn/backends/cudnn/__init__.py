"""NVIDIA's fused attention, through JAX's cuDNN primitives.

cuDNN masks by itself only for "causal", with or without a window. Any other mask, segment ids
included, goes in as a dense additive one. Its packed layout is not used: that needs a static cap
on the documents in a row, which training cannot know, and backward's workspace grows with the cap.
"""

from collections.abc import Iterator

import jax

from levattn.backends import limits as checks
from levattn.backends.cudnn import call as cudnn_call
from levattn.backends.install import UPGRADE_CUDNN
from levattn.machines.environment import Environment, cudnn_release
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.problem.operands import Operands

_HOPPER = (9, 0)

_MAX_MASK_ELEMENTS = 2**30
"""2 GiB: one row of 32,768 tokens."""
_MAX_ELEMENTS = 2**31 - 1
"""cuDNN's offsets into q, k and v are 32 bits wide."""
_MAX_GRID = 65535
"""Batch and heads each index a CUDA grid dimension."""


def objections(problem: Problem, environment: Environment) -> list[Objection]:
    return [
        *checks.nvidia_gpu(environment),
        *checks.ampere_or_later(environment),
        *_install(environment),
        *checks.sixteen_bits(problem),
        *checks.sizes_up_to(_size_limit(environment), problem),
        *_features(problem),
        *_determinism(problem, environment),
        *_capacity(problem),
    ]


def attend(problem: Problem, operands: Operands) -> jax.Array:
    return cudnn_call.attend(problem, operands)


def _install(environment: Environment) -> Iterator[Objection]:
    capability, version = environment.compute_capability, environment.cudnn_version
    if capability is None:
        return
    if version is None:
        yield Objection("JAX cannot load the cuDNN library", UPGRADE_CUDNN)
        return
    found = cudnn_release(version)
    if version < 90200:
        yield Objection(f"needs cuDNN 9.2 or later, got {found}", UPGRADE_CUDNN)
    if version in (91000, 91001):
        yield Objection(f"cuDNN's front end refuses version {found}, for known bugs", UPGRADE_CUDNN)
    if capability == (10, 3) and version < 91100:
        yield Objection(f"needs cuDNN 9.11 or later on sm_103, got {found}", UPGRADE_CUDNN)


def _size_limit(environment: Environment) -> int:
    """JAX lets 256 through after Hopper too, but backward then fails to compile."""
    return 256 if environment.compute_capability in (_HOPPER, None) else 128


def _features(problem: Problem) -> Iterator[Objection]:
    if problem.soft_cap is not None:
        yield Objection(f"has no soft cap, got {problem.soft_cap}", checks.USE_AUTO)
    if problem.has_sinks:
        yield Objection(f"has no attention sinks, got {problem.heads}", checks.USE_AUTO)
    if problem.dropout_rate:
        yield Objection(
            f"cannot draw dropout from a JAX key, got a rate of {problem.dropout_rate}",
            f"set the attention dropout to 0, or {checks.USE_AUTO}",
        )
    if problem.has_bias:
        yield Objection("would round a bias and its gradient to 16 bits, got one", checks.USE_AUTO)


def _determinism(problem: Problem, environment: Environment) -> Iterator[Objection]:
    if not problem.deterministic:
        return
    if environment.compute_capability not in (_HOPPER, None):
        yield Objection(
            f"cannot promise a deterministic backward on {environment.device}", checks.USE_AUTO
        )
    elif not environment.xla_deterministic:
        yield Objection(
            "is deterministic only under XLA's flag, got a deterministic call without it",
            "add --xla_gpu_exclude_nondeterministic_ops=true to XLA_FLAGS",
        )


def _capacity(problem: Problem) -> Iterator[Objection]:
    smaller = f"lower the batch size on each device, or {checks.USE_AUTO}"
    plan = cudnn_call.Plan.of(problem)
    if plan.dense:
        mask_heads = problem.heads if problem.mask_per_head else 1
        elements = problem.batch * mask_heads * plan.q_len * plan.kv_len
        if elements > _MAX_MASK_ELEMENTS:
            yield Objection(
                f"needs a dense mask of {elements / 2**29:.2f} GiB for this call, "
                f"over the limit of {_MAX_MASK_ELEMENTS // 2**29} GiB",
                smaller,
            )
    elements = problem.batch * max(plan.q_len, plan.kv_len) * problem.heads * plan.size
    if elements > _MAX_ELEMENTS:
        yield Objection(f"needs fewer than 2^31 elements in an array, got {elements}", smaller)
    if max(problem.batch, problem.heads) > _MAX_GRID:
        yield Objection(
            f"needs batch and heads of at most {_MAX_GRID}, "
            f"got {problem.batch} and {problem.heads}",
            smaller,
        )

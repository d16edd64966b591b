"""NVIDIA's fused attention, by two routes.

`packed` takes rows of documents through cuDNN's graph API, and needs our compiled module. `dense`
takes everything through JAX's primitives, and any mask but "causal" as a dense additive one.
"""

import dataclasses
from collections.abc import Set
from functools import partial

import jax
import jax.numpy as jnp

from levattn.backends import detour, limits
from levattn.backends.contract import Implementation, Saved, Tier
from levattn.backends.cudnn import dense, needs, packed, passes, strays
from levattn.backends.cudnn.graph import Graph
from levattn.backends.install import upgrade_cudnn
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result
from levattn.request import AttentionBackend

_HUGE = 2.0**12
"""cuDNN recomputes the weights from a float32 log-sum-exp, which from here on is too coarse."""


def _tier(skips_work: bool, machine: Environment) -> Tier:
    """cuDNN has kernels for sm_10x and we have none. On sm_12x both have only `mma.sync`."""
    leads = skips_work and limits.generation(machine) == limits.DATA_CENTRE_BLACKWELL
    return Tier.NATIVE if leads else Tier.PORTABLE


def _packed_forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    usual = partial(passes.forward, packed, problem, machine, operands)
    has_misfit = strays.needs_mending(problem, machine, operands)
    saved = detour.choose([has_misfit], partial(strays.forward, problem, machine, operands), usual)
    return Saved(saved.result, (saved.stats, has_misfit))


def _packed_backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    lse, has_misfit = saved.stats
    own = Saved(saved.result, lse)
    usual = partial(passes.backward, packed, problem, machine, operands, own, cotangent, wanted)
    is_huge = _is_huge(lse)
    rare = partial(strays.backward, problem, machine, operands, own, cotangent, wanted, is_huge)
    return detour.choose([has_misfit, is_huge], rare, usual)


def _dense_backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    usual = partial(passes.backward, dense, problem, machine, operands, saved, cotangent, wanted)
    rare = partial(detour.backward, problem, machine, operands, cotangent, wanted)
    return detour.choose([_is_huge(saved.stats)], rare, usual)


def _is_huge(lse: jax.Array) -> jax.Array:
    return (jnp.isfinite(lse) & (jnp.abs(lse) >= _HUGE)).any()


DENSE = Implementation(
    name="cudnn",
    backend=AttentionBackend.CUDNN,
    # It would round a bias and its gradient to 16 bits. A precision comes only with float32.
    honours={"causal", "window", "bidirectional_window", "shifted", "ranged", "packed", "has_sinks"}
    | {"has_mask", "mask_per_head", "deterministic", "precision", "return_lse", "partial_keys"},
    tier=lambda problem, machine: _tier(not Graph.of(problem).dense, machine),
    objections=needs.of_dense,
    repair=upgrade_cudnn,
    forward=partial(passes.forward, dense),
    backward=_dense_backward,
)
PACKED = dataclasses.replace(
    DENSE,
    name="cudnn-packed",
    tier=lambda _, machine: _tier(True, machine),
    # Elsewhere cuDNN's scratch memory would grow with the slots times the row's length.
    is_offered=lambda problem, machine: (
        packed.fits(problem)
        and limits.generation(machine) in (limits.HOPPER, limits.DATA_CENTRE_BLACKWELL)
    ),
    objections=needs.of_packed,
    notes=lambda *_: ["takes the documents in its packed layout"],
    forward=_packed_forward,
    backward=_packed_backward,
)

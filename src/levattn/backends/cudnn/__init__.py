"""NVIDIA's fused attention, by two routes.

`packed` takes rows of documents through cuDNN's graph API, and needs our compiled module. `dense`
takes everything through JAX's primitives, and any mask but "causal" as a dense additive one.
"""

import dataclasses
from collections.abc import Set
from functools import partial

from levattn.backends import detour, limits
from levattn.backends.contract import Implementation, Saved, Tier
from levattn.backends.cudnn import dense, needs, packed, passes
from levattn.backends.cudnn.graph import Graph
from levattn.backends.install import upgrade_cudnn
from levattn.machines.environment import Environment
from levattn.problem import Problem
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result
from levattn.request import AttentionBackend


def _tier(skips_work: bool, machine: Environment) -> Tier:
    """cuDNN has kernels for sm_10x and we have none. On sm_12x both have only `mma.sync`."""
    leads = skips_work and limits.generation(machine) == limits.DATA_CENTRE_BLACKWELL
    return Tier.NATIVE if leads else Tier.PORTABLE


def _packed_forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    usual = partial(passes.forward, packed, problem, machine, operands)
    return detour.forward(packed.misfits(operands), usual, problem, machine, operands)


def _packed_backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    def usual(own: Saved) -> Gradients:
        return passes.backward(packed, problem, machine, operands, own, cotangent, wanted)

    return detour.backward([], usual, problem, machine, operands, saved, cotangent, wanted)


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
    backward=partial(passes.backward, dense),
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

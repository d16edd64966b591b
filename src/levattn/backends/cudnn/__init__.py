"""NVIDIA's fused attention, through JAX's cuDNN primitives.

cuDNN masks by itself only for "causal", with or without a window. Any other mask, segment ids
included, goes in as a dense additive one. Its packed layout is not used: that needs a static cap
on the documents in a row, which training cannot know, and backward's workspace grows with the cap.
"""

from collections.abc import Iterator

from levattn.backends import limits
from levattn.backends.contract import Implementation, Tier
from levattn.backends.cudnn.graph import Graph
from levattn.backends.cudnn.passes import backward, forward
from levattn.backends.install import upgrade_cudnn
from levattn.machines.environment import Environment, cudnn_release
from levattn.objection import Objection
from levattn.problem import Problem
from levattn.request import AttentionBackend

_HOPPER = (9, 0)

_MAX_MASK_ELEMENTS = 2**30
"""2 GiB: one row of 32,768 tokens."""
_MAX_ELEMENTS = 2**31 - 1
"""cuDNN's offsets into q, k and v are 32 bits wide."""
_MAX_GRID = 65535
"""Batch and heads each index a CUDA grid dimension."""


def _objections(problem: Problem, machine: Environment) -> list[Objection]:
    return [
        *limits.nvidia_gpu(machine),
        *_install(machine),
        *_sixteen_bits(problem),
        *limits.sizes_up_to(_size_limit(machine), problem),
        *_room_for_lse(problem, machine),
        *_determinism(problem, machine),
        *_capacity(problem),
    ]


def _tier(problem: Problem, machine: Environment) -> Tier:
    """cuDNN has kernels for Blackwell and we have none, but it skips no work in a dense mask."""
    on_blackwell = (machine.compute_capability or (0, 0)) >= limits.BLACKWELL
    return Tier.NATIVE if on_blackwell and not Graph.of(problem).dense else Tier.PORTABLE


def _install(machine: Environment) -> Iterator[Objection]:
    capability, version = machine.compute_capability, machine.cudnn_version
    if capability is None:
        return
    fix = upgrade_cudnn(machine)
    if version is None:
        yield Objection("JAX cannot load the cuDNN library", fix)
        return
    found = cudnn_release(version)
    if version < 90200:
        yield Objection(f"needs cuDNN 9.2 or later, got {found}", fix)
    if version in (91000, 91001):
        yield Objection(f"cuDNN's front end refuses version {found}, for known bugs", fix)
    if capability == (10, 3) and version < 91100:
        yield Objection(f"needs cuDNN 9.11 or later on sm_103, got {found}", fix)


def _size_limit(machine: Environment) -> int:
    """JAX lets 256 through after Hopper too, but backward then fails to compile."""
    return 256 if machine.compute_capability in (_HOPPER, None) else 128


def _sixteen_bits(problem: Problem) -> Iterator[Objection]:
    if problem.dtype not in ("bfloat16", "float16"):
        yield Objection(
            f"needs bfloat16 or float16, got {problem.dtype}",
            "cast q to bfloat16, as `trainer.mp: p=f32,c=bfloat16` does",
        )


def _room_for_lse(problem: Problem, machine: Environment) -> Iterator[Objection]:
    limit = _size_limit(machine)
    if (
        problem.return_lse
        and max(problem.head_size, problem.value_size) <= limit < Graph.of(problem).size
    ):
        yield Objection(
            f"needs a value size of at most {limit - 2} for the gradient of the log-sum-exp, "
            f"got {problem.value_size}"
        )


def _determinism(problem: Problem, machine: Environment) -> Iterator[Objection]:
    if not problem.deterministic:
        return
    if machine.compute_capability not in (_HOPPER, None):
        yield Objection(f"cannot promise a deterministic backward on {machine.device}")
    elif not machine.xla_deterministic:
        yield Objection(
            "is deterministic only under XLA's flag, got a deterministic call without it",
            "add --xla_gpu_exclude_nondeterministic_ops=true to XLA_FLAGS",
        )


def _capacity(problem: Problem) -> Iterator[Objection]:
    smaller = "lower the batch size on each device"
    graph = Graph.of(problem)
    if graph.dense:
        mask_heads = problem.heads if problem.mask_per_head else 1
        elements = problem.batch * mask_heads * graph.q_len * graph.kv_len
        if elements > _MAX_MASK_ELEMENTS:
            yield Objection(
                f"needs a dense mask of {elements / 2**29:.2f} GiB for this call, "
                f"over the limit of {_MAX_MASK_ELEMENTS // 2**29} GiB",
                smaller,
            )
    elements = problem.batch * max(graph.q_len, graph.kv_len) * problem.heads * graph.size
    if elements > _MAX_ELEMENTS:
        yield Objection(f"needs fewer than 2^31 elements in an array, got {elements}", smaller)
    if max(problem.batch, problem.heads) > _MAX_GRID:
        yield Objection(
            f"needs batch and heads of at most {_MAX_GRID}, "
            f"got {problem.batch} and {problem.heads}",
            smaller,
        )


DENSE = Implementation(
    name="cudnn",
    backend=AttentionBackend.CUDNN,
    # It would round a bias and its gradient to 16 bits. A precision comes only with float32.
    honours={"causal", "window", "bidirectional_window", "shifted", "ranged", "packed"}
    | {"has_mask", "mask_per_head", "deterministic", "precision", "return_lse", "partial_keys"},
    tier=_tier,
    objections=_objections,
    repair=upgrade_cudnn,
    forward=forward,
    backward=backward,
)

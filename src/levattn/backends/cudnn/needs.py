"""What cuDNN needs of a machine and of a call."""

from collections.abc import Iterator

from levattn.backends import install, limits
from levattn.backends.cudnn.folding import MAX_ELEMENTS, MAX_GRID
from levattn.backends.cudnn.graph import Graph, largest_sizes, sizes_of
from levattn.backends.install import upgrade_cudnn
from levattn.machines.environment import Environment, cudnn_release
from levattn.machines.native import Build
from levattn.objection import Objection
from levattn.problem import Problem

_MAX_MASK_ELEMENTS = 2**30
"""2 GiB: one row of 32,768 tokens."""
_SMALLER = "lower the batch size on each device"


def of_dense(problem: Problem, machine: Environment) -> list[Objection]:
    return [*_of_both(problem, machine), *_determinism(problem, machine), *_dense_mask(problem)]


def of_packed(problem: Problem, machine: Environment) -> list[Objection]:
    found, layout = _of_both(problem, machine), "its packed layout"
    if not (isinstance(machine.build, Build) and machine.build.cudnn):
        reason = f"{layout} needs a compiled module that was built with CUDA and cuDNN's headers"
        found.append(Objection(reason, install.REBUILD))
    elif unsuited := next(install.unsuited_build(machine), None):
        found.append(Objection(f"{layout} cannot run, as {unsuited.reason}", unsuited.fix))
    if (version := machine.cudnn_version) and version < 90700:
        reason = f"{layout} needs cuDNN 9.7 or later, got {cudnn_release(version)}"
        found.append(Objection(reason, upgrade_cudnn(machine)))
    if problem.deterministic:
        found.append(Objection(f"{layout} has no deterministic backward in linear memory"))
    return found


def _of_both(problem: Problem, machine: Environment) -> list[Objection]:
    return [
        *limits.nvidia_gpu(machine),
        *_install(machine),
        *_sixteen_bits(problem),
        *_sizes(problem, machine),
        *_capacity(problem, machine),
    ]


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


def _sixteen_bits(problem: Problem) -> Iterator[Objection]:
    if problem.dtype not in ("bfloat16", "float16"):
        yield Objection(
            f"needs bfloat16 or float16, got {problem.dtype}",
            "cast q to bfloat16, as `trainer.mp: p=f32,c=bfloat16` does",
        )


def _sizes(problem: Problem, machine: Environment) -> Iterator[Objection]:
    room = largest_sizes(machine)
    if any(problem.head_size <= head and problem.value_size <= value for head, value in room):
        most = max(value for head, value in room if problem.head_size <= head) - 2
        if problem.return_lse and problem.value_size > most:
            yield Objection(
                f"needs a value size of at most {most} for the gradient of the log-sum-exp, "
                f"got {problem.value_size}"
            )
    else:
        yield from limits.sizes_up_to(room[-1][1], problem)


def _determinism(problem: Problem, machine: Environment) -> Iterator[Objection]:
    if not problem.deterministic:
        return
    generation = limits.generation(machine)
    is_new = generation == limits.DATA_CENTRE_BLACKWELL and (machine.cudnn_version or 0) >= 91800
    if generation not in (limits.HOPPER, None) and not is_new:
        yield Objection(f"cannot promise a deterministic backward on {machine.device}")
    elif not machine.xla_deterministic:
        yield Objection(
            "is deterministic only under XLA's flag, got a deterministic call without it",
            "add --xla_gpu_exclude_nondeterministic_ops=true to XLA_FLAGS",
        )


def _dense_mask(problem: Problem) -> Iterator[Objection]:
    graph = Graph.of(problem)
    heads = problem.heads if problem.mask_per_head else 1
    elements = problem.batch * heads * graph.q_len * graph.kv_len
    if graph.dense and elements > _MAX_MASK_ELEMENTS:
        yield Objection(
            f"needs a dense mask of {elements / 2**29:.2f} GiB for this call, "
            f"over the limit of {_MAX_MASK_ELEMENTS // 2**29} GiB",
            _SMALLER,
        )


def _capacity(problem: Problem, machine: Environment) -> Iterator[Objection]:
    graph, size = Graph.of(problem), max(sizes_of(problem, machine))
    elements = problem.batch * max(graph.q_len, graph.kv_len) * problem.heads * size
    if elements > MAX_ELEMENTS:
        yield Objection(f"needs fewer than 2^31 elements in an array, got {elements}", _SMALLER)
    if max(problem.batch, problem.heads) > MAX_GRID:
        yield Objection(
            f"needs batch and heads of at most {MAX_GRID}, got {problem.batch} and {problem.heads}",
            _SMALLER,
        )

"""What cuDNN is asked to do for a problem. Pure."""

from dataclasses import dataclass

from levattn.backends import limits
from levattn.machines.environment import Environment
from levattn.problem import Problem

LENGTH_STEP = 128
"""Backward rejects odd lengths with a mask, and some releases any below 64. On Hopper, a key length
of 64 modulo 128 gives NaN in dq where a row's logits are all very low."""
_SIZE_STEP = 16
"""Otherwise the packed layout's scratch memory is not linear in tokens."""


def round_up(n: int, step: int) -> int:
    return -(-n // step) * step


def largest_sizes(machine: Environment) -> list[tuple[int, int]]:
    """The pairs of a head size and a value size that backward takes, from the smallest."""
    generation, version = limits.generation(machine), machine.cudnn_version or 0
    if generation in (limits.HOPPER, None):
        return [(256, 256)]
    later = {(192, 128): 91100, (256, 256): 92300}
    has_more = generation == limits.DATA_CENTRE_BLACKWELL
    return [(128, 128), *(pair for pair, first in later.items() if has_more and version >= first)]


def sizes_of(problem: Problem, machine: Environment) -> tuple[int, int]:
    """What heads and values are padded to. The log-sum-exp's cotangent takes two more values.

    Below the first pair they are made equal: on Hopper some unequal ones give wrong gradients.
    """
    head, value = problem.head_size, problem.value_size + 2 * problem.return_lse
    size, (first, *exact) = round_up(max(head, value), _SIZE_STEP), largest_sizes(machine)
    fitting = [pair for pair in exact if size > first[0] and head <= pair[0] and value <= pair[1]]
    return fitting[0] if fitting else (size, size)


@dataclass(frozen=True)
class Graph:
    """Of the route through JAX's primitives."""

    q_len: int
    kv_len: int
    scale: float
    causal: bool
    """cuDNN's own top-left causal mask, which lets it skip tiles."""
    window: int | None
    """cuDNN's own window. It sees the future unless `causal` is set, and excludes a dense mask."""
    dense: bool

    @staticmethod
    def of(problem: Problem) -> "Graph":
        q_len = round_up(problem.q_len, LENGTH_STEP)
        kv_len = round_up(problem.kv_len, LENGTH_STEP)
        causal = (problem.causal or problem.window is not None) and not problem.shifted
        # Under a causal mask no real query reaches the padded keys, and every row sees a key.
        hides_padding = causal and problem.q_len <= problem.kv_len
        dense = (
            problem.packed
            or problem.has_mask
            or problem.shifted
            or problem.ranged
            or problem.bidirectional_window is not None
            or (not hides_padding and (kv_len != problem.kv_len or problem.window is not None))
        )
        windowed = not dense and problem.window is not None and problem.window < problem.q_len
        return Graph(
            q_len=q_len,
            kv_len=kv_len,
            scale=problem.scale,
            causal=causal,
            window=problem.window if windowed else None,
            dense=dense,
        )

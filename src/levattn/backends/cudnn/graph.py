"""What cuDNN is asked to do for a problem. Pure."""

from dataclasses import dataclass

from levattn.problem import Problem

_LENGTH_STEP = 128
"""Backward rejects odd lengths with a mask, and some releases any below 64. On Hopper, a key length
of 64 modulo 128 gives NaN in dq where a row's logits are all very low."""
_SIZE_STEP = 8


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


@dataclass(frozen=True)
class Graph:
    q_len: int
    kv_len: int
    size: int
    """Of heads and values alike, as only some GPUs and releases let them differ.
    The gradient of the log-sum-exp takes two columns beside the values."""
    scale: float
    causal: bool
    """cuDNN's own top-left causal mask, which lets it skip tiles."""
    window: int | None
    """cuDNN's own window. It sees the future unless `causal` is set, and excludes a dense mask."""
    dense: bool

    @staticmethod
    def of(problem: Problem) -> "Graph":
        q_len = _round_up(problem.q_len, _LENGTH_STEP)
        kv_len = _round_up(problem.kv_len, _LENGTH_STEP)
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
            size=_round_up(
                max(problem.head_size, problem.value_size + 2 * problem.return_lse), _SIZE_STEP
            ),
            scale=problem.scale,
            causal=causal,
            window=problem.window if windowed else None,
            dense=dense,
        )

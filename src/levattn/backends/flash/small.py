"""Which calls go to the GPU kernels in csrc/cuda/small, as they would leave a tile mostly empty."""

from levattn.backends.flash.families import HOPPER, Family
from levattn.backends.flash.targets import Arrays
from levattn.problem import Problem
from levattn.problem.operands import Operands

_SHORT, _FEW_KEYS = 64, 32
_LARGEST_SIZE, _LARGEST_FOR_FEW_KEYS = 256, 128


def takes_forward(family: Family, p: Problem) -> bool:
    """Each 16 queries and heads of a group read the keys again, so there must be few of either."""
    longest = 16 if family is HOPPER else 32  # its large tiles keep up with memory
    has_few_queries = p.q_len <= 4 or (p.q_len <= longest and p.q_len * p.group <= 64)
    has_few_keys = p.kv_len <= _FEW_KEYS and _size(p) <= 64
    return _may_take(family, p) and (has_few_queries or has_few_keys or is_short(p))


def takes_backward(family: Family, p: Problem) -> bool:
    """Unless the rows are short, a bias goes to the kernels that sum its gradient on the way."""
    size = _size(p)
    has_few_queries = p.q_len * p.group <= (64 if size <= 64 else 32 if size <= 128 else 16)
    has_few_keys = is_short(p) or (p.kv_len <= _FEW_KEYS and not p.has_bias)
    return _may_take(family, p) and (
        (has_few_keys and size <= _LARGEST_FOR_FEW_KEYS) or (has_few_queries and not p.has_bias)
    )


def takes_strays(p: Problem) -> bool:
    """See `Apart` in csrc/call.h. These options would need each key's own position."""
    by_position = p.has_mask or p.has_bias or p.has_alibi or p.dropout_rate
    return not by_position and _size(p) <= _LARGEST_SIZE


def takes_float32(family: Family, p: Problem) -> bool:
    """As it is, without a scaled copy. A backward pass would need that copy's very logits."""
    return p.forward_only and takes_forward(family, p)


def spans(p: Problem, operands: Operands) -> Arrays:
    """None if they hide nothing. A kernel must wait for them before it can ask for any key."""
    windows = p.window, p.bidirectional_window
    if not (p.causal or p.shifted or p.ranged) and windows == (None, None):
        return {}
    return {"span_begins": operands.span_begins, "span_ends": operands.span_ends}


def _may_take(family: Family, p: Problem) -> bool:
    """Only a plan can skip other documents' keys."""
    return family.on_gpu and not p.packed and _size(p) <= _LARGEST_SIZE


def is_short(p: Problem) -> bool:
    return max(p.q_len, p.kv_len) <= _SHORT


def _size(p: Problem) -> int:
    return max(p.head_size, p.value_size)

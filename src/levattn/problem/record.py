"""What an attention call asks for: everything that is known at trace time, and no arrays."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from jax.lax import PrecisionLike


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One device's share of an attention call. Frozen and hashable, so it can key caches.

    A field with a default is a feature or a hint. A backend must declare each feature it honours.
    """

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    dtype: str
    scale: float

    causal: bool = False
    window: int | None = None
    """Query i sees the keys i - window < j <= i, whether or not `causal` is set. Here and below, a
    causal offset is added to i."""
    bidirectional_window: int | None = None
    """Query i sees the keys with |i - j| <= bidirectional_window."""
    shifted: bool = False
    """The three fields above do not tell where the spans lie: a causal offset moves them, and so
    does a shard's place in its row."""
    ranged: bool = False
    """The call has key ranges, so the spans may be anything."""
    packed: bool = False
    """The call has segment ids."""
    has_mask: bool = False
    mask_per_head: bool = False
    """The explicit mask differs between heads."""
    has_bias: bool = False
    has_alibi: bool = False
    has_sinks: bool = False
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    deterministic: bool = False
    """Repeats of the backward pass must give equal bits."""
    precise_gradients: bool | None = None
    """The gradients must not suffer from the rounding of the output. None: if possible."""
    precision: PrecisionLike = None
    """Of the matrix products. Always None for 16-bit inputs, whose products it cannot change."""
    return_lse: bool = False
    partial_keys: bool = False
    """dk and dv are parts of a sum over context shards. A backend that can gives them unrounded."""
    forward_only: bool = False
    """No backward pass follows. Like the next two, it is set after the choice."""
    seldom_runs: bool = False
    """The pass is the rare branch of a condition, so memory counts more than time."""
    beside_traffic: bool = False
    """A collective is meant to run at the same time, and needs a few SMs."""
    as_large: bool = dataclasses.field(default=False, metadata={"is_hint": True})
    """The call stands in for a large one in a test, and should take that one's kernels."""

    @property
    def wide_dtype(self) -> str:
        """Of the scores and the softmax."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def wants_precision(self) -> bool:
        return self.precise_gradients is not False and not self.forward_only

    @property
    def group(self) -> int:
        """Query heads for each key head. Query head h reads key head h // group."""
        return self.heads // self.kv_heads

    def __str__(self) -> str:
        words = [
            self.dtype,
            f"q[{self.batch},{self.q_len},{self.heads},{self.head_size}]",
            f"kv_heads={self.kv_heads}",
        ]
        details = {
            f"kv_len={self.kv_len}": self.kv_len != self.q_len,
            f"value_size={self.value_size}": self.value_size != self.head_size,
            f"scale={self.scale:g}": not math.isclose(self.scale, self.head_size**-0.5),
            "causal": self.causal,
            "offset": self.shifted,
            f"window={self.window}": self.window is not None,
            f"bidirectional_window={self.bidirectional_window}": (
                self.bidirectional_window is not None
            ),
            "ranges": self.ranged,
            "packed": self.packed,
            "mask": self.has_mask,
            "bias": self.has_bias,
            "alibi": self.has_alibi,
            "sinks": self.has_sinks,
            f"soft_cap={self.soft_cap}": self.soft_cap is not None,
            f"dropout={self.dropout_rate:g}": self.dropout_rate > 0,
            "deterministic": self.deterministic,
            "precise": self.precise_gradients is True,
            "imprecise": self.precise_gradients is False,
            "lse": self.return_lse,
        }
        return " ".join(words + [text for text, present in details.items() if present])


def _optional(problem: Any) -> list[dataclasses.Field]:
    fields = [f for f in dataclasses.fields(problem) if not f.metadata.get("is_hint")]
    return [f for f in fields if f.default is not dataclasses.MISSING]


def features(problem: Any) -> dict[str, object]:
    """Those that are set in a `Problem` or a `PagedProblem`, with their values."""
    changed = {
        f.name: x for f in _optional(problem) if (x := getattr(problem, f.name)) != f.default
    }
    return {name: x for name, x in changed.items() if x is not False}  # False asks for nothing


FEATURES = tuple(f.name for f in _optional(Problem))

LLAMA_LAYER = Problem(
    batch=8,
    q_len=4096,
    kv_len=4096,
    heads=32,
    kv_heads=8,
    head_size=128,
    value_size=128,
    dtype="bfloat16",
    scale=128**-0.5,
    causal=True,
    packed=True,
)
"""A typical call, for when there is no other to ask about: Llama 3 8B on packed rows."""

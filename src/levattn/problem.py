"""What an attention call asks for: everything that is known at trace time, and no arrays."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Problem:
    """One device's share of an attention call. Frozen and hashable, so it can key caches."""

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
    """Query i sees the keys i - window < j <= i, whether or not `causal` is set."""
    bidirectional_window: int | None = None
    """Query i sees the keys with |i - j| <= bidirectional_window."""
    shifted: bool = False
    """The three fields above do not tell the whole band (a causal offset moves it, for one), so
    only `Operands.band` does."""
    packed: bool = False
    """The call has segment ids."""
    has_mask: bool = False
    has_bias: bool = False
    has_sinks: bool = False
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    deterministic: bool = False
    """Repeats of the backward pass must give equal bits."""

    @property
    def group(self) -> int:
        """Query heads for each key head. Query head h reads key head h // group."""
        return self.heads // self.kv_heads

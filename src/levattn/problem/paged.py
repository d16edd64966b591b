"""A call of paged attention: its record, its arrays, and the checks that make them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from levattn.problem import page_tables, values
from levattn.problem.operands import UNBOUNDED


@dataclass(frozen=True, kw_only=True)
class PagedProblem:
    """One device's share of a call. As in `Problem`, a field with a default is a feature."""

    tokens: int
    heads: int
    kv_heads: int
    head_size: int
    pages: int
    page_size: int
    sequences: int
    """This and the next are the tables' capacity."""
    pages_per_sequence: int
    dtype: str
    cache_dtype: str
    scale: float

    window: int | None = None
    soft_cap: float | None = None
    has_sinks: bool = False
    precision: PrecisionLike = None
    """Of the matrix products. Always None if both dtypes are the same 16-bit one."""

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def product_dtype(self) -> str:
        """The narrowest that holds both the queries and the cache."""
        if self.dtype == self.cache_dtype:
            return self.dtype
        return "float64" if "float64" in (self.dtype, self.cache_dtype) else "float32"

    @property
    def wide_dtype(self) -> str:
        """Of the scores and the softmax."""
        return "float64" if self.product_dtype == "float64" else "float32"

    def __str__(self) -> str:
        words = [
            f"paged {self.dtype} q[{self.tokens},{self.heads},{self.head_size}]",
            f"kv_heads={self.kv_heads} page_size={self.page_size}",
        ]
        details = {
            f"cache={self.cache_dtype}": self.cache_dtype != self.dtype,
            f"scale={self.scale:g}": not math.isclose(self.scale, self.head_size**-0.5),
            f"window={self.window}": self.window is not None,
            "sinks": self.has_sinks,
            f"soft_cap={self.soft_cap}": self.soft_cap is not None,
        }
        return " ".join(words + [text for text, present in details.items() if present])


class PagedOperands(NamedTuple):
    """The tables are int32, and any entry may hold anything: a backend clamps what it reads,
    and `page_tables.spoil` marks the result."""

    q: jax.Array
    kv_pages: jax.Array
    kv_lens: jax.Array
    page_indices: jax.Array
    cu_q_lens: jax.Array
    num_seqs: jax.Array
    sinks: jax.Array | None


def normalise(
    q: ArrayLike,
    kv_pages: ArrayLike,
    kv_lens: ArrayLike,
    page_indices: ArrayLike,
    cu_q_lens: ArrayLike,
    num_seqs: ArrayLike,
    *,
    scale: float | None = None,
    soft_cap: float | None = None,
    window: int | None = None,
    sinks: ArrayLike | None = None,
) -> tuple[PagedProblem, PagedOperands]:
    """The arguments are those of `levattn.paged_attention`."""
    q = values.floats("q", q, ("tokens", "heads", "size"))
    cache = values.floats("kv_pages", kv_pages, ("pages", "page_size", "2 * kv_heads", "size"))
    (tokens, heads, size), (pages, page_size, both, _) = q.shape, cache.shape
    shapes = f"got q {q.shape} and kv_pages {cache.shape}"
    if size != cache.shape[3]:
        raise ValueError(f"q and kv_pages must agree in size, {shapes}.")
    if both % 2 or heads % (both // 2):
        raise ValueError(
            f"kv_pages must hold a key and a value for each key head, and q's heads must be a "
            f"multiple of those, {shapes}."
        )
    table = values.positions("page_indices", page_indices, clamped_later=True)
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"page_indices must be [seqs, pages_per_seq], got {table.shape}.")
    sequences, pages_per_sequence = table.shape
    if (most := max(pages, pages_per_sequence) * page_size) >= UNBOUNDED:
        raise ValueError(f"The cache and a sequence must have under 2^30 slots, got {most}.")

    def ints(name: str, value: ArrayLike, *shapes: tuple[int, ...]) -> jax.Array:
        x = values.positions(name, value, clamped_later=True)
        if x.shape not in shapes:
            raise ValueError(
                f"{name} must have the shape {shapes[0]}, as page_indices has room for "
                f"{sequences} sequences, got {x.shape}."
            )
        return x.reshape(shapes[0])

    operands = PagedOperands(
        q,
        cache,
        ints("kv_lens", kv_lens, (sequences,)),
        table,
        ints("cu_q_lens", cu_q_lens, (sequences + 1,)),
        ints("num_seqs", num_seqs, (), (1,)),
        None if sinks is None else values.per_head("sinks", sinks, heads),
    )
    widest = q.dtype if q.dtype == cache.dtype else jnp.dtype(jnp.float32)
    problem = PagedProblem(
        tokens=tokens,
        heads=heads,
        kv_heads=both // 2,
        head_size=size,
        pages=pages,
        page_size=page_size,
        sequences=sequences,
        pages_per_sequence=pages_per_sequence,
        dtype=q.dtype.name,
        cache_dtype=cache.dtype.name,
        scale=size**-0.5 if scale is None else values.scale(scale, q.dtype),
        window=values.count("window", window, least=1),
        soft_cap=values.soft_cap(soft_cap),
        has_sinks=sinks is not None,
        precision=values.precision(None, widest),
    )
    given = kv_lens, page_indices, cu_q_lens, num_seqs
    page_tables.check_known(problem, dict(zip(page_tables.TABLES, given, strict=True)))
    return problem, operands

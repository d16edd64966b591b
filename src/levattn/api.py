"""Attention on plain arrays. Each function checks its arguments, and calls `serve`."""

from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from levattn import operations, settings
from levattn.problem import arguments, paged
from levattn.problem.arguments import KeyRanges
from levattn.problem.segments import SegmentIds
from levattn.request import RequestLike
from levattn.serve import serve


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    causal_offset: ArrayLike | None = None,
    window: int | None = None,
    bidirectional_window: int | None = None,
    key_ranges: KeyRanges | None = None,
    segment_ids: SegmentIds | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_key: jax.Array | None = None,
    deterministic: bool | None = None,
    precise_gradients: bool | None = None,
    precision: PrecisionLike = None,
    return_lse: bool = False,
    spec: PartitionSpec | None = None,
    context_strategy: str | None = None,
    backend: RequestLike | None = None,
) -> Any:
    """Attention in this order: scale, add ALiBi and bias, soft cap, mask, softmax, dropout.

    Query i sees key j when every mask argument allows it. A query that sees no key gives zero
    output and zero gradient. The softmax is computed in at least float32. So are the scores, except
    that on an accelerator `reference` may store those of 16-bit inputs as scaled float16.

    The arrays are [batch, length, heads, size]. docs/python-api.md describes every argument.

    Raises:
        BackendUnavailableError: No requested backend can serve the call. Raised while tracing.
    """
    options = {
        n: x for n, x in locals().items() if n not in ("spec", "context_strategy", "backend")
    }
    problem, operands = arguments.normalise(**options)
    asked = settings.for_call(backend, context_strategy)
    result = serve(operations.DENSE, problem, operands, asked, spec=spec)
    return tuple(result) if problem.return_lse else result.out


def paged_attention(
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
    backend: RequestLike | None = None,
) -> jax.Array:
    """Causal attention for generation, on sequences whose keys and values lie in a cache of pages.

    A sequence's queries are its last tokens, and the cache already holds their keys. The four
    tables may be traced. Their unused entries, and the cache's unused slots, may hold anything.
    Results repeat bit for bit. There is no gradient.

    q and the result are [tokens, heads, size]. docs/generation.md describes every argument.

    Raises:
        BackendUnavailableError: No requested backend can serve the call. Raised while tracing.
    """
    tables = kv_lens, page_indices, cu_q_lens, num_seqs
    problem, operands = paged.normalise(
        q, kv_pages, *tables, scale=scale, soft_cap=soft_cap, window=window, sinks=sinks
    )
    return serve(operations.PAGED, problem, operands, settings.for_call(backend))

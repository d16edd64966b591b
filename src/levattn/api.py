"""The public functions."""

import dataclasses
from typing import Any

import jax
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from levattn import request, settings, sharding
from levattn.machines import detection
from levattn.problem import arguments, paged
from levattn.problem.arguments import KeyRanges
from levattn.problem.segments import SegmentIds
from levattn.request import ContextStrategy, RequestLike
from levattn.selection import agreement, dispatch
from levattn.sharding import paged as paged_sharding


def enable(
    backend: RequestLike = "auto",
    *,
    deterministic: bool = False,
    precise_gradients: bool = False,
    context_strategy: str = "auto",
) -> None:
    """Does what `attention_backend` and the other YAML keys do.

    It may be called again; jitted functions then trace anew. It touches no device before
    `jax.distributed.initialize`. In a run of several processes, call it on each.
    """
    from levattn import plugin  # only those who call `enable` need it

    settings.replace(
        _settings(
            backend,
            context_strategy,
            deterministic=deterministic,
            precise_gradients=precise_gradients,
        )
    )
    plugin.activate()
    agreement.join()


def configure[Config](
    config: Config,
    backend: RequestLike = "auto",
    *,
    deterministic: bool = False,
    precise_gradients: bool = False,
    context_strategy: str = "auto",
) -> Config:
    """A copy of a Levanter config that carries our keys, as if it had been read from YAML.

    They go with it through pickle and `dataclasses.replace`, and take effect wherever it is run.
    """
    from levattn.plugin import carrier

    if not dataclasses.is_dataclass(config) or isinstance(config, type):
        raise TypeError(f"config must be a config such as TrainLmConfig(...), got {config!r}.")
    copy = carrier.with_keys(
        config,
        _settings(
            backend,
            context_strategy,
            deterministic=deterministic,
            precise_gradients=precise_gradients,
        ),
    )
    if not carrier.is_enabled_by_a_call():
        carrier.adopt(copy)
    return copy


def _settings(backend: RequestLike, strategy: str, **flags: bool) -> settings.Settings:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}.")
    chosen = ContextStrategy.parse(strategy)
    return settings.Settings(request.parse(backend), context_strategy=chosen, **flags)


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
    output and zero gradient. Scores and softmax are computed in at least float32.

    The arrays are [batch, length, heads, size]. docs/python-api.md describes every argument.

    Raises:
        BackendUnavailableError: No requested backend can serve the call. Raised while tracing.
    """
    problem, operands = arguments.normalise(
        q,
        k,
        v,
        causal=causal,
        causal_offset=causal_offset,
        window=window,
        bidirectional_window=bidirectional_window,
        key_ranges=key_ranges,
        segment_ids=segment_ids,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        deterministic=deterministic,
        precise_gradients=precise_gradients,
        precision=precision,
        return_lse=return_lse,
    )
    cut = sharding.cut_for(problem, operands, spec, context_strategy)
    runner = dispatch.decide(cut.local, detection.holding(operands.q), backend, remarks=cut.remarks)
    result = sharding.run(runner, cut, operands)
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
    cut = paged_sharding.cut_for(problem, operands)
    runner = dispatch.decide(cut.local, detection.holding(operands.kv_pages), backend)
    return paged_sharding.run(runner, cut, operands)

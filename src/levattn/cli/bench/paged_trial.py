"""Times one backend's paged attention on made-up sequences, and checks its result."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from levattn.backends.runner import Runner
from levattn.cli.bench import stock, trial
from levattn.machines import detection
from levattn.problem import PagedProblem, paged_oracle
from levattn.problem.paged import PagedOperands
from levattn.request import AttentionBackend

_RUBBISH = 2_000_000
"""What Levanter leaves in the unused entries of its tables."""
_DECODING = 64


def tables(
    queries: np.ndarray, lengths: np.ndarray, page_size: int, capacity: tuple[int, int]
) -> dict[str, np.ndarray]:
    """For sequences whose pages are shuffled. `capacity` is the shape of the page table."""
    counts = -(-np.asarray(lengths) // page_size)
    page_indices = np.full(capacity, _RUBBISH, np.int32)
    in_use = np.arange(capacity[1])[None] < counts[:, None]
    page_indices[: len(counts)][in_use] = np.random.default_rng(0).permutation(counts.sum())

    def padded(values: Any, size: int) -> np.ndarray:
        return np.pad(np.int32(values), (0, size - len(values)), constant_values=_RUBBISH)

    return {
        "kv_lens": padded(lengths, capacity[0]),
        "page_indices": page_indices,
        "cu_q_lens": padded(np.cumsum([0, *queries]), capacity[0] + 1),
        "num_seqs": np.array(len(counts), np.int32),
    }


def draw(problem: PagedProblem, median: int) -> tuple[PagedProblem, PagedOperands]:
    """A decoding step if every token can have a sequence, and otherwise prompts that fill them."""
    p = problem
    spread = np.random.default_rng(0).lognormal(np.log(median), 0.7, min(p.sequences, p.tokens))
    lengths = spread.astype(int).clip(1, p.pages_per_sequence * p.page_size)
    if p.tokens <= p.sequences:
        lengths = lengths[:_DECODING]
        queries = np.ones_like(lengths)
    else:
        lengths = np.diff(lengths.cumsum().clip(max=p.tokens), prepend=0)
        queries = lengths = lengths[lengths > 0]
    p = dataclasses.replace(p, pages=int((-(-lengths // p.page_size)).sum()))
    keys = jax.random.split(jax.random.key(0), 3)
    cache_shape = (p.pages, p.page_size, 2 * p.kv_heads, p.head_size)
    operands = PagedOperands(
        q=jax.random.normal(keys[0], (p.tokens, p.heads, p.head_size), p.dtype),
        kv_pages=jax.random.normal(keys[1], cache_shape, p.cache_dtype),
        sinks=jax.random.normal(keys[2], (p.heads,)) if p.has_sinks else None,
        **jax.device_put(
            tables(queries, lengths, p.page_size, (p.sequences, p.pages_per_sequence))
        ),
    )
    return p, operands


def measure(name: str, inputs: tuple[PagedProblem, PagedOperands]) -> trial.Measurement:
    problem, operands = inputs
    machine = detection.current()
    attend = (
        stock.attend_paged
        if name == "levanter"
        else Runner(AttentionBackend(name), machine).attend_paged
    )
    compiled: Any = jax.jit(functools.partial(attend, problem)).lower(operands).compile()
    milliseconds = 1000 * trial.seconds_a_call(lambda: compiled(operands))
    deviation = paged_oracle.compare(
        compiled(operands),
        **operands._asdict(),
        **{name: getattr(problem, name) for name in ("scale", "soft_cap", "window")},
        tf32=machine.platform != "cpu" and problem.precision is None,
        only=[0],
    )
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return trial.Measurement(milliseconds, scratch, deviation.error, deviation.ok)

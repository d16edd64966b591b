"""A step of paged attention on made-up sequences."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from levattn.backends.runner import Runner
from levattn.problem import PagedProblem, oracle, paged_oracle
from levattn.problem.paged import PagedOperands
from levattn.trials.values import normal

_RUBBISH = 2_000_000
"""What Levanter leaves in the unused entries of its tables."""
_DECODING = 64
_PROMPT_TOKENS, _TABLE_TOKENS = 200, 512


def small(p: PagedProblem) -> list[PagedProblem]:
    """A decoding step and prompts: which of the two a call is shows only at run time."""
    kv_heads = min(p.kv_heads, 2)
    step = dataclasses.replace(
        p,
        tokens=3,
        heads=kv_heads * p.group,
        kv_heads=kv_heads,
        pages=1,  # the trial takes as many as it needs
        sequences=3,
        pages_per_sequence=-(-_TABLE_TOKENS // p.page_size),
        scale=p.head_size**-0.5,
        window=p.window and 30,
        soft_cap=p.soft_cap and 3.0,
    )
    return [step, dataclasses.replace(step, tokens=_PROMPT_TOKENS)]


def bounded(p: PagedProblem) -> PagedProblem:
    """A trial has only the pages of the few sequences that it makes up."""
    return p


_HEADS: Any = {"heads": 32, "kv_heads": 8, "head_size": 128, "scale": 1.0, "page_size": 128}
_SIZES: Any = dict.fromkeys(("tokens", "pages", "sequences", "pages_per_sequence"), 1)
_USUAL = PagedProblem(dtype="bfloat16", cache_dtype="bfloat16", **_HEADS, **_SIZES)
_CHANGES: list[Any] = [
    {},
    {"window": 1, "soft_cap": 1.0, "has_sinks": True, "head_size": 64, "page_size": 16},
    {"dtype": "float16", "cache_dtype": "float16", "head_size": 256, "heads": 8},
    {"dtype": "float32"},
]
EVERY_FEATURE = [p for x in _CHANGES for p in small(dataclasses.replace(_USUAL, **x))]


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


class Trial:
    """A decoding step if every token can have a sequence, and otherwise prompts that fill them."""

    attend = staticmethod(Runner.attend)

    def __init__(self, p: PagedProblem, median_length: int) -> None:
        random = np.random.default_rng(0)
        spread = random.lognormal(np.log(median_length), 0.7, min(p.sequences, p.tokens))
        lengths = spread.astype(int).clip(1, p.pages_per_sequence * p.page_size)
        if p.tokens <= p.sequences:
            lengths = lengths[:_DECODING]
            queries = np.ones_like(lengths)
        else:
            lengths = np.diff(lengths.cumsum().clip(max=p.tokens), prepend=0)
            queries = lengths = lengths[lengths > 0]
        self.problem = p = dataclasses.replace(p, pages=int((-(-lengths // p.page_size)).sum()))
        cache_shape = (p.pages, p.page_size, 2 * p.kv_heads, p.head_size)
        arrays: Any = tables(queries, lengths, p.page_size, (p.sequences, p.pages_per_sequence)) | {
            "q": normal(random, (p.tokens, p.heads, p.head_size), p.dtype),
            "kv_pages": normal(random, cache_shape, p.cache_dtype),
            "sinks": random.standard_normal(p.heads, "f4") if p.has_sinks else None,
        }
        self.arguments = (PagedOperands(**arrays),)

    def program(self, attend: Callable[..., jax.Array]) -> Any:
        return jax.jit(functools.partial(attend, self.problem))

    def deviations(self, run: Callable[..., Any], tf32: bool) -> dict[str, oracle.Deviation]:
        """Of the first few sequences."""
        options = {name: getattr(self.problem, name) for name in ("scale", "soft_cap", "window")}
        only = range(min(int(self.arguments[0].num_seqs), 3))
        call: Any = self.arguments[0]._asdict() | options | {"tf32": tf32, "only": only}
        return {"the paged output": paged_oracle.compare(run(*self.arguments), **call)}

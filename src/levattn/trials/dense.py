"""A forward and a backward pass on made-up inputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from levattn.backends.runner import Runner
from levattn.problem import LLAMA_LAYER, Problem, arguments, oracle
from levattn.trials.running import DEVICE_LOCK
from levattn.trials.values import documents, normal

_RAGGED, _ALIGNED, _SHORTER = 300, 256, 170
"""Lengths. The first has whole tiles, tiles on the diagonal and a part of one, for any kernel."""
_SHORT_ROWS = (1, 4, 8, 16, 32, 50)
"""They stand for the lengths up to 64, which may have kernels of their own."""
_SPLIT = 1100
"""Enough keys for split-KV."""
_LARGE = 2**30
"""Pairs times the head size. From about here on, Hopper's backward takes its persistent kernels."""
_MOST_ELEMENTS, _MOST_PAIRS = 2**25, 2**26
"""In one array of a bounded problem, and in its mask or bias."""
_CHECKED_QUERIES = 128
_LUCK_OF_SUMS = 4
"""Sinks and slopes have a number for each head, in which plain attention may be exact by chance."""


def small(p: Problem) -> list[Problem]:
    """Values that choose no variant are fixed, so that many calls share these."""
    kv_heads = 2 if p.group < 4 else 1
    ragged = dataclasses.replace(
        p,
        batch=2 if p.group <= 8 else 1,
        q_len=_stand_in(p.q_len, p.kv_len),
        kv_len=_SPLIT if p.kv_len >= max(1024, 4 * p.q_len) else _stand_in(p.kv_len, p.q_len),
        heads=kv_heads * p.group,
        kv_heads=kv_heads,
        scale=p.head_size**-0.5,
        window=p.window and 70,
        bidirectional_window=None if p.bidirectional_window is None else 40,
        soft_cap=p.soft_cap and 3.0,
        dropout_rate=p.dropout_rate and 0.25,
        as_large=p.as_large or p.batch * p.heads * p.q_len * p.kv_len * p.head_size > _LARGE,
    )
    if p.causal or p.packed or p.kv_len % 128:
        return [ragged]
    return [ragged, dataclasses.replace(ragged, kv_len=_ALIGNED)]  # cuDNN then needs no mask


def _stand_in(length: int, other_side: int) -> int:
    if length <= 64:
        return next((n for n in _SHORT_ROWS if n >= length), _SHORT_ROWS[-1])
    return _SHORTER if length < other_side else _RAGGED


def bounded(p: Problem) -> Problem:
    """It halves the batch, then the heads, and the lengths last, as they bear most on speed."""
    elements = p.batch * max(p.q_len, p.kv_len) * p.heads * max(p.head_size, p.value_size)
    heads = p.heads if p.has_bias or p.mask_per_head else 1
    pairs = p.batch * heads * p.q_len * p.kv_len if p.has_mask or p.has_bias else 0
    if elements <= _MOST_ELEMENTS and pairs <= _MOST_PAIRS:
        return p
    half: Any = {"q_len": -(-p.q_len // 2), "kv_len": -(-p.kv_len // 2)}
    if p.batch > 1:
        half = {"batch": p.batch // 2}
    elif p.kv_heads > 1 and (elements > _MOST_ELEMENTS or heads > 1):
        half = {"kv_heads": p.kv_heads // 2, "heads": p.kv_heads // 2 * p.group}
    return bounded(dataclasses.replace(p, **half))


_UNPACKED: Any = {"packed": False}
_CHANGES: list[Any] = [
    {},
    _UNPACKED,
    _UNPACKED | {"causal": False, "q_len": 1},
    _UNPACKED | {"shifted": True, "q_len": 1, "return_lse": True},
    _UNPACKED | {"shifted": True, "q_len": 100},
    _UNPACKED | {"q_len": 49, "kv_len": 49, "has_bias": True},
    _UNPACKED | {"batch": 1, "q_len": 200, "kv_len": 200},
    _UNPACKED | {"ranged": True},
    _UNPACKED | {"causal": False, "bidirectional_window": 1, "head_size": 64, "value_size": 64},
    {"window": 1, "has_sinks": True, "heads": 64},
    {"dtype": "float16", "heads": 8, "head_size": 80, "value_size": 80},
    {"dtype": "float32"},
    {"head_size": 192},
    {"head_size": 256, "value_size": 256},
    {"head_size": 512, "value_size": 512},
    {"soft_cap": 1.0, "dropout_rate": 0.5},
    {"has_mask": True, "mask_per_head": True},
    {"has_bias": True, "has_alibi": True},
    {"deterministic": True},
    {"precise_gradients": False},
]
EVERY_FEATURE = [p for x in _CHANGES for p in small(dataclasses.replace(LLAMA_LAYER, **x))]


class Trial:
    """Segment ids, key ranges and a mask each keep a query within its document."""

    def __init__(self, problem: Problem, document_length: int) -> None:
        p, draw = problem, functools.partial(normal, np.random.default_rng(0))
        floats = {
            "q": draw((p.batch, p.q_len, p.heads, p.head_size), p.dtype),
            "k": draw((p.batch, p.kv_len, p.kv_heads, p.head_size), p.dtype),
            "v": draw((p.batch, p.kv_len, p.kv_heads, p.value_size), p.dtype),
        }
        if p.has_sinks:
            floats["sinks"] = draw((p.heads,))
        if p.has_alibi:
            floats["alibi_slopes"] = np.geomspace(2**-3, 2**-8, p.heads, dtype="f4")
        if p.has_bias:
            floats["bias"] = draw((1, p.heads, p.q_len, p.kv_len))
        cotangent = {"out": draw((p.batch, p.q_len, p.heads, p.value_size), p.dtype)}
        if p.return_lse:
            cotangent["lse"] = draw((p.batch, p.q_len, p.heads))
        names = ("causal", "window", "bidirectional_window", "scale", "soft_cap", "dropout_rate")
        self.problem, self.static = p, {name: getattr(p, name) for name in (*names, "return_lse")}
        self.arguments = floats, _masks(p, document_length), cotangent
        self._judge = functools.cache(self._make_judge)

    @staticmethod
    def attend(runner: Runner, problem: Problem, **call: Any) -> Any:
        return runner.attend(problem, arguments.normalise(**call)[1])

    def program(self, attend: Callable[..., Any]) -> Any:
        """`attend` gives the output, and then the log-sum-exp if the problem has it."""

        def both_passes(floats: Any, arrays: Any, cotangent: Any) -> dict[str, jax.Array]:
            def forward(floats: Any) -> dict[str, jax.Array]:
                found = attend(self.problem, **floats, **arrays, **self.static)
                return dict(zip(("out", "lse"), jax.tree.leaves(found), strict=False))

            results, pull_back = jax.vjp(forward, floats)
            return results | pull_back(cotangent)[0]

        return jax.jit(both_passes)

    def deviations(self, run: Callable[..., Any], tf32: bool) -> dict[str, oracle.Deviation]:
        sparse, part_of, judge = self._judge(tf32)
        found = judge(part_of(run(*self.arguments[:2], sparse)))
        for name in found.keys() & {"sinks", "alibi_slopes"}:
            found[name] = oracle.Deviation(found[name].error, _LUCK_OF_SUMS * found[name].allowed)
        words = {"out": "the output", "lse": "the log-sum-exp"}
        return {words.get(name, f"the gradient of {name}"): x for name, x in found.items()}

    def _make_judge(self, tf32: bool) -> tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]:
        """A cotangent, what to keep of the results under it, and the judge of that.

        In a large call only some queries of one row and key head get a cotangent, which keeps the
        oracle small.
        """
        p, (floats, arrays, cotangent) = self.problem, self.arguments
        sample = np.arange(p.q_len)
        rows = heads = kv_heads = slice(None)
        if p.batch * p.heads * p.q_len * p.kv_len > 16 * _RAGGED**2:
            sample = np.unique(np.linspace(0, p.q_len - 1, _CHECKED_QUERIES).astype(int))
            rows, heads, kv_heads = slice(1), slice(p.group), slice(1)
        parts: dict[str, Any] = {
            **dict.fromkeys(("q", "out", "lse"), np.s_[rows, sample, heads]),
            **dict.fromkeys(("k", "v"), np.s_[rows, :, kv_heads]),
            **dict.fromkeys(("mask", "bias"), np.s_[rows, heads, sample]),
            **dict.fromkeys(("sinks", "alibi_slopes"), heads),
        }

        def part_of(given: dict[str, Any]) -> dict[str, Any]:
            return {n: np.asarray(x)[parts[n]] if n in parts else x for n, x in given.items()}

        sparse = {name: np.zeros_like(x) for name, x in cotangent.items()}
        for name, x in (kept := part_of(cotangent)).items():
            sparse[name][parts[name]] = x
        call = part_of(floats | arrays) | self.static
        if p.packed:
            q_ids, kv_ids = call["segment_ids"]
            call["segment_ids"] = q_ids[rows, sample], kv_ids[rows]
        if p.ranged:
            call["key_ranges"] = call["key_ranges"][0][rows, sample], None
        d_out = (kept["out"], kept["lse"]) if p.return_lse else kept["out"]
        return sparse, part_of, oracle.judge(d_out, positions=sample, tf32=tf32, **call)


def _masks(p: Problem, document_length: int) -> dict[str, Any]:
    """They are run-time inputs, so preparing them counts in a time."""
    arrays: dict[str, Any] = {}
    # A shard of a long row is timed as its last, which has the most keys to see.
    offset = max(p.kv_len - p.q_len, 0) if p.shifted and p.causal else 0
    if p.shifted and p.causal:
        arrays["causal_offset"] = np.int32(offset)
    if p.dropout_rate:
        with DEVICE_LOCK:
            arrays["dropout_key"] = jax.random.key(0).block_until_ready()
    ids = documents(p.batch, max(p.q_len, p.kv_len), document_length)
    if p.packed and p.q_len == _RAGGED and not p.window:  # under one, cuDNN would go another way
        ids[0, ids[0] != np.roll(ids[0], 3)] = -1  # padding between documents has its own kernels
    q_ids, kv_ids = ids[:, offset : offset + p.q_len], ids[:, : p.kv_len]
    if p.packed:
        arrays["segment_ids"] = q_ids, kv_ids
    if p.ranged:
        arrays["key_ranges"] = np.array([*map(np.searchsorted, ids, q_ids)], np.int32), None
    if p.has_mask:
        heads = np.arange(p.heads if p.mask_per_head else 1)[:, None, None]
        is_shown = (np.arange(p.kv_len) + heads) % 101 != 0  # so that the mask is no mere span
        arrays["mask"] = (q_ids[:, None, :, None] == kv_ids[:, None, None]) & is_shown
    return arrays

"""The numbers that trials are made of."""

import math

import numpy as np

_PERIOD = 1_000_003
"""A prime, so that no two rows of an array are equal."""


def normal(
    random: np.random.Generator, shape: tuple[int, ...], dtype: str = "float32"
) -> np.ndarray:
    """A large array repeats itself, as drawing it all would take seconds."""
    drawn = random.standard_normal(min(math.prod(shape), _PERIOD), "f4")
    return np.resize(drawn.astype(dtype), shape)


def median_document(row_length: int) -> int:
    """For where the real documents are unknown. On rows of 4,096 it is near that of web text."""
    return max(row_length // 6, 1)


def documents(batch: int, length: int, median: int) -> np.ndarray:
    """Segment ids for documents of log-normal length, cut into rows."""
    sizes = np.random.default_rng(0).lognormal(np.log(median), 1.0, batch * length)
    ends = np.cumsum(np.maximum(sizes.astype(np.int64), 1))
    ids = np.searchsorted(ends, np.arange(batch * length), side="right").reshape(batch, length)
    return (ids - ids[:, :1]).astype(np.int32)

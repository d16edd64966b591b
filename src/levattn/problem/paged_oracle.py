"""Judges a result of paged attention: it gathers each sequence, and asks the dense oracle."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from levattn.problem import oracle


def compare(
    out: Any,
    *,
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    window: int | None = None,
    only: Iterable[int] | None = None,
    **options: Any,
) -> oracle.Deviation:
    """The worst deviation of any sequence, or of `only` some. `options` go to `oracle.compare`."""
    out, q, cu_q_lens = np.asarray(out), np.asarray(q), np.asarray(cu_q_lens)
    unused = np.abs(out[cu_q_lens[int(num_seqs)] :].astype(np.float32))
    deviations = [oracle.Deviation(float(unused.max(initial=0)), 0.0)]
    for index in range(int(num_seqs)) if only is None else only:
        rows, length = slice(*cu_q_lens[index : index + 2]), int(kv_lens[index])
        if rows.start == rows.stop:
            continue
        pages = np.asarray(page_indices[index])[: -(-length // kv_pages.shape[1])]
        slots = np.asarray(kv_pages[pages]).reshape(1, -1, *kv_pages.shape[2:])[:, :length]
        ends = np.arange(length - len(q[rows]), length) + 1
        call = {"q": q[None, rows], "k": slots[:, :, 0::2], "v": slots[:, :, 1::2]}
        call["key_ranges"] = (None if window is None else ends - window, ends)
        got = {"out": out[None, rows]}
        deviations.append(oracle.compare(got, None, **call, **options)["out"])
    return max(deviations, key=lambda deviation: (not deviation.ok, deviation.error))

"""Finds what is wrong in the tables of a paged call. Known tables raise; traced ones give NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from levattn.problem.operands import UNBOUNDED

TABLES = ("kv_lens", "page_indices", "cu_q_lens", "num_seqs")


def _faults(p: Any, xp: Any, kv_lens: Any, page_indices: Any, cu_q_lens: Any, num_seqs: Any) -> Any:
    """For each table, which of its entries are in use and wrong. `xp` is NumPy or JAX's."""
    in_use = xp.arange(p.sequences + 1, dtype=xp.int32) <= num_seqs
    # Of two bounds that are out of order either may be wrong, so both count.
    running_max: Any = np.maximum.accumulate if xp is np else jax.lax.cummax  # jnp's is a loop
    highest = running_max(xp.where(in_use, cu_q_lens, 0))
    lowest = ~running_max(~xp.where(in_use, cu_q_lens, p.tokens)[::-1])[::-1]
    queries = xp.diff(xp.clip(cu_q_lens, 0, p.tokens))
    has_queries = in_use[1:] & (queries > 0)
    lengths = xp.clip(kv_lens, 0, p.pages_per_sequence * p.page_size)
    first_key = lengths - queries + 1 - min(p.window or UNBOUNDED, UNBOUNDED)
    starts = xp.arange(p.pages_per_sequence, dtype=xp.int32)[None] * p.page_size
    is_read = (starts < lengths[:, None]) & (starts + p.page_size > first_key[:, None])
    return {
        "num_seqs": (num_seqs < 0) | (num_seqs > p.sequences),
        "cu_q_lens": in_use & ((cu_q_lens < 0) | (cu_q_lens > p.tokens) | (highest != lowest)),
        "kv_lens": has_queries & ((kv_lens != lengths) | (kv_lens < queries)),
        "page_indices": has_queries[:, None]
        & is_read
        & ((page_indices < 0) | (page_indices >= p.pages)),
    }


def check_known(p: Any, given: dict[str, Any]) -> None:
    """Raises for the first wrong entry that can be told from the tables that are not traced."""
    known = {name: np.asarray(x, np.int64) for name, x in given.items() if _is_known(x)}
    rules = {
        "num_seqs": f"it must be from 0 to the {p.sequences} sequences that the tables hold",
        "cu_q_lens": f"those in use must never fall, and lie from 0 to q's {p.tokens} tokens",
        "kv_lens": "a length must be at least its sequence's queries, and at most the "
        f"{p.pages_per_sequence * p.page_size} keys that its pages hold",
        "page_indices": f"the cache has the pages 0 to {p.pages - 1}",
    }
    shapes = {"kv_lens": p.sequences, "page_indices": (p.sequences, p.pages_per_sequence)}
    shapes |= {"cu_q_lens": p.sequences + 1, "num_seqs": ()}
    tables = {
        name: known.get(name, np.zeros(shape, int)).reshape(shape) for name, shape in shapes.items()
    }
    faults = _faults(p, np, **tables)
    for name, rule in rules.items():  # each is judged by those before it
        if name not in known:
            return
        if faults[name].any():
            at = np.argwhere(faults[name])[:2].tolist()[: 2 if name == "cu_q_lens" else 1]
            entries = " and ".join(
                f"{name}{place or ''} is {tables[name][tuple(place)]}" for place in at
            )
            raise ValueError(f"{entries}, but {rule}. Fix: correct the table")


def _is_known(x: Any) -> bool:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        return False
    return not isinstance(x, jax.Array) or x.is_fully_addressable


def spoil(p: Any, operands: Any, out: jax.Array) -> jax.Array:
    """Makes NaN the rows of every sequence that has a wrong entry."""
    faults = _faults(p, jnp, *(getattr(operands, name) for name in TABLES))
    used = jnp.arange(p.sequences, dtype=jnp.int32) < operands.num_seqs
    bounds, wrong = faults["cu_q_lens"], faults["kv_lens"] | faults["page_indices"].any(1)
    wrong |= used & (bounds[:-1] | bounds[1:])
    rows, edges = jnp.arange(p.tokens, dtype=jnp.int32), operands.cu_q_lens[:, None]
    # A row lies in a sequence if it is past one of its bounds and not the other.
    inside = (rows[None] >= edges[:-1]) != (rows[None] >= edges[1:])
    spoilt = (wrong[:, None] & inside).any(0) | faults["num_seqs"]
    # A scatter leaves the sound rows unread, where a selection would copy them all. Without the
    # barrier, XLA may check the tables again for each of its elements.
    places = jax.lax.optimization_barrier(jnp.where(spoilt, rows, p.tokens))
    return out.at[places].set(jnp.nan, mode="drop")

"""The engine's book-keeping as gathers and scatters.

Levanter loops over tokens and sequences, and on a GPU each turn of such a loop waits for the host.
An index of `max_seqs` stands for no slot here: a scatter drops it.
"""

import dataclasses
import functools
from contextvars import ContextVar
from typing import Any

import equinox as eqx
import haliax as hax
import jax
import jax.numpy as jnp
from levanter.inference.page_table import PageBatchInfo
from levanter.inference.utils import INVALID, is_stop_signal, is_valid, purge

pages_are_reserved = ContextVar("pages_are_reserved", default=False)
"""While set, a trace leaves out the check for free pages, which would wait for the host."""


def allocate(
    stock: Any, sequences: Any, page_table: Any, token_slot_ids: Any, token_pos_ids: Any
) -> Any:
    """A sequence's tokens are next to each other, and the padding comes last."""
    count, size = sequences.max_seqs, sequences.page_size
    slots, positions = token_slot_ids.array, token_pos_ids.array
    is_real = (slots >= 0) & (slots < count)
    slots = jnp.where(is_real, slots, count)
    is_first = is_real & (slots != jnp.roll(slots, 1).at[0].set(-1))
    members = jnp.where(is_real, jnp.cumsum(is_first) - 1, count)
    batch = jnp.full(count, INVALID).at[members].set(slots, mode="drop")
    queries = jnp.zeros(count, jnp.int32).at[members].add(1, mode="drop")

    reached = jnp.where(_rows(sequences.used_mask, slots, False), positions + 1, 0)
    lengths = sequences.seq_lens.array.at[slots].max(reached, mode="drop")
    sequences, page_table = _take_pages(_with(sequences, seq_lens=lengths), page_table, batch)

    pages = sequences.page_indices.array.at[slots, positions // size].get(
        mode="fill", fill_value=INVALID
    )
    places = jnp.where(is_valid(pages), pages * size + positions % size, INVALID)
    info = PageBatchInfo(
        slot_ids=hax.named(batch, "seq"),
        page_indices=hax.named(_rows(sequences.page_indices, batch, INVALID), ("seq", "page")),
        seq_lens=hax.named(_rows(sequences.seq_lens, batch, INVALID), "seq"),
        cu_q_lens=hax.named(jnp.cumulative_sum(queries, include_initial=True), "seq"),
        num_seqs=is_first.sum(dtype=jnp.int32),
        new_token_dests=hax.named(places, "position"),
        page_size=size,
    )
    return sequences, page_table, info


def _take_pages(sequences: Any, page_table: Any, slots: jax.Array) -> Any:
    """Gives the slots, in order, the lowest free pages until their lengths are covered."""
    rows = _rows(sequences.page_indices, slots, INVALID)
    held = is_valid(rows).sum(1)
    lacking = jnp.maximum(-(-_rows(sequences.seq_lens, slots, 0) // sequences.page_size) - held, 0)
    references = page_table.page_ref_counts.array
    is_free = references == 0
    if not pages_are_reserved.get():
        is_short = lacking.sum() > is_free.sum()
        lacking = eqx.error_if(lacking, is_short, "Out of free pages during allocation")
    free = jnp.nonzero(is_free, size=len(is_free))[0]
    nth = jnp.arange(rows.shape[1])[None] - held[:, None]
    taken = free.at[(jnp.cumsum(lacking) - lacking)[:, None] + nth].get(mode="clip")
    rows = jnp.where((nth >= 0) & (nth < lacking[:, None]), taken, rows)
    references += is_free & (jnp.cumsum(is_free) <= lacking.sum())
    sequences = _scatter(sequences, slots, page_indices=rows, kv_pages=rows)
    return sequences, _with(page_table, page_ref_counts=references)


def update_tokens(
    stock: Any,
    state: Any,
    new_tokens: Any,
    local_slot_ids: Any,
    new_log_probs: Any,
    num_new_tokens: Any,
) -> Any:
    order = jnp.arange(new_tokens.size)
    is_real = (order < num_new_tokens) & is_valid(local_slot_ids.array)
    slots = jnp.where(is_real, local_slot_ids.array, state.max_seqs)
    same = slots[:, None] == slots[None]
    earlier = (same & (order[None] < order[:, None])).sum(1)
    positions = _rows(state.seq_lens, slots, 0) + earlier
    state = _scatter(state, (slots, positions), tokens=new_tokens.array)
    if state.logprobs is not None:
        state = _scatter(state, (slots, positions), logprobs=new_log_probs.array)

    ends = positions + 1 >= _rows(state.max_num_tokens, slots, 0)
    if state.stop_tokens is not None:
        back = positions[:, None] + jnp.arange(1 - state.stop_tokens.axis_size("position"), 1)[None]
        tails = state.tokens.array.at[slots[:, None], back].get(
            mode="fill", fill_value=INVALID, wrap_negative_indices=False
        )
        ends |= jax.vmap(_stops)(tails, _rows(state.stop_tokens, slots, INVALID))
    last = jnp.where(earlier == same.sum(1) - 1, slots, state.max_seqs)
    state = _scatter(state, last, finished=ends)
    sequences = _scatter(state.sequences, last, seq_lens=positions + 1)

    leaves = hax.named(ends | ~is_real, "position")
    queued = new_tokens, local_slot_ids, hax.named(positions, "position")
    queue = state.tqueue.enqueue_tokens(*(purge(x, leaves) for x in queued), (~leaves.array).sum())
    return dataclasses.replace(state, sequences=sequences, tqueue=queue)


def _stops(tail: jax.Array, stops: jax.Array) -> jax.Array:
    named = hax.named(tail, "position"), hax.named(stops, ("stop_seq", "position"))
    return is_stop_signal(*named).array


def start_sequences(stock: Any, gen_state: Any, work: Any) -> Any:
    """A clone shares its parent's full pages, so the parents get theirs first."""
    state, wishes, none = gen_state.decode_state, work.seq_params, gen_state.decode_state.max_seqs
    slots, parents = work.new_slot_ids.array, work.clone_targets.array
    slots = jnp.where((jnp.arange(len(slots)) < work.new_num_seqs) & is_valid(slots), slots, none)
    clones = jnp.where(is_valid(parents), slots, none)

    blank = {"page_indices": INVALID, "kv_pages": INVALID, "used_mask": True}
    lengths = work.prompt_lengths.array
    sequences = _scatter(state.sequences, slots, seq_lens=lengths, clone_sources=parents, **blank)
    table = state.page_table
    sequences, table = _take_pages(sequences, table, jnp.where(is_valid(parents), none, slots))
    is_full = jnp.arange(table.pages_per_seq)[None] < lengths[:, None] // table.page_size
    shared = jnp.where(is_full, _rows(sequences.page_indices, parents, INVALID), INVALID)
    sequences = _scatter(sequences, clones, page_indices=shared)
    sequences, table = _take_pages(sequences, _refer(table, shared, 1), clones)

    state = dataclasses.replace(state, sequences=sequences, page_table=table)
    fields = {name: getattr(wishes, name) for name in ("max_num_tokens", "temperature", "top_p")}
    fields |= {"prng_keys": wishes.key, "tokens": work.prompt_tokens.array, "finished": False}
    fields |= {} if state.logprobs is None else {"logprobs": jnp.nan}
    fields |= {} if state.stop_tokens is None else {"stop_tokens": wishes.stop_tokens}
    state = _scatter(state, slots, **fields)
    state = _scatter(state, clones, tokens=_rows(state.tokens, parents, INVALID))
    return dataclasses.replace(gen_state, decode_state=state)


def start_parents_first(stock: Any, gen_state: Any, work: Any) -> Any:
    """The same through Levanter's own function, whatever that does."""

    def only(is_chosen: Any) -> Any:
        slots = hax.where(is_chosen, work.new_slot_ids, INVALID)
        return dataclasses.replace(work, new_slot_ids=slots)

    gen_state = stock(gen_state, only(~is_valid(work.clone_targets)))
    queue = work.queue
    state, _ = gen_state.decode_state.allocate_for_seq(queue.queued_slot_ids, queue.queued_pos_ids)
    gen_state = dataclasses.replace(gen_state, decode_state=state)
    return stock(gen_state, only(is_valid(work.clone_targets)))


@functools.partial(jax.jit, donate_argnums=0)
def release(state: Any, is_done: jax.Array) -> Any:
    """Frees those slots, and the pages that no other holds."""
    pages = jnp.where(is_done[:, None], state.sequences.page_indices.array, INVALID)
    sequences = state.sequences.clear_slots(hax.named(is_done, "seq"))
    table = _refer(state.page_table, pages, -1)
    return dataclasses.replace(state, sequences=sequences, page_table=table)


def _refer(page_table: Any, pages: jax.Array, change: int) -> Any:
    counts = page_table.page_ref_counts.array
    changes = jnp.where(is_valid(pages), change, 0)
    return _with(page_table, page_ref_counts=counts.at[pages].add(changes, mode="drop"))


def _rows(x: Any, slots: jax.Array, otherwise: int) -> jax.Array:
    return x.array.at[slots].get(mode="fill", fill_value=otherwise)


def _with(owner: Any, **arrays: jax.Array) -> Any:
    """Each field keeps its axes, if it has any."""
    fields = {
        name: jax.tree.unflatten(jax.tree.structure(getattr(owner, name)), [array])
        for name, array in arrays.items()
    }
    return dataclasses.replace(owner, **fields)


def _scatter(owner: Any, at: Any, **values: Any) -> Any:
    def put(name: str) -> jax.Array:
        old, new = (getattr(x, "array", x) for x in (getattr(owner, name), values[name]))
        return old.at[at].set(INVALID if new is None else new, mode="drop")

    return _with(owner, **{name: put(name) for name in values})

"""Each replacement for speed against the function of Levanter's that it replaces."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import settings

hax = pytest.importorskip("haliax")

from levanter.inference.jit_scheduler import DecodeState
from levanter.inference.page_table import PageTable
from levanter.inference.utils import INVALID
from levanter.layers.sampler import Sampler

from support import engines


def both(function):
    """Gives a function of the same arguments that gives our result and stock's."""
    program = jax.jit(function)

    def run(*arguments):
        levattn.enable("auto")
        with settings.using(settings.Settings()):
            stock = program(*arguments)
        return program(*arguments), stock

    return run


def assert_equal(ours, stock):
    jax.tree.map(np.testing.assert_array_equal, ours, stock)


def row(values, size=8):
    return hax.named(np.int32([*values, *[INVALID] * (size - len(values))]), "position")


def random_state(random):
    state = DecodeState.init(PageTable.init(24, 5, 3, 5), INVALID, 2, 2, 16)
    named = lambda x: hax.named(np.int32(x), "seq")
    stops = np.where(
        random.random((5, 2, 2)) < [0.5, 0], INVALID, random.integers(3, size=(5, 2, 2))
    )
    sequences = dataclasses.replace(
        state.sequences,
        seq_lens=named(random.integers(4, size=5)),
        used_mask=hax.ones({"seq": 5}, bool),
    )
    references = hax.named(np.int32(random.permutation([2] * 4 + [0] * 20)), "page")
    return dataclasses.replace(
        state,
        sequences=sequences,
        page_table=dataclasses.replace(state.page_table, page_ref_counts=references),
        tokens=hax.named(np.int32(random.integers(3, size=(5, 15))), ("seq", "position")),
        stop_tokens=hax.named(np.int32(stops), state.stop_tokens.axes),
        max_num_tokens=named(random.integers(2, 8, size=5)),
    )


def test_allocation():
    allocate, random = both(lambda state, *x: state.allocate_for_seq(*x)), np.random.default_rng(0)
    for _ in range(20):
        state = random_state(random)
        for _ in range(2):  # the second time some pages are held
            slots = np.repeat(random.permutation(5), random.integers(4, size=5))[:8]
            lengths = np.asarray(state.seq_lens.array)
            positions = [lengths[s] + (slots[:i] == s).sum() for i, s in enumerate(slots)]
            (state, ours), (expected, stock) = allocate(state, row(slots), row(positions))
            assert_equal(state, expected)
            used = int(stock.num_seqs)  # stock counts the padding as one more sequence
            assert_equal(ours.cu_q_lens.array[: used + 1], stock.cu_q_lens.array[: used + 1])
            assert_equal(ours.slot_ids.array[:used], stock.slot_ids.array[:used])
            unused = {"cu_q_lens": None, "slot_ids": None}
            assert_equal(*(dataclasses.replace(x, **unused) for x in (ours, stock)))


def test_allocation_without_a_free_page_raises():
    levattn.enable("auto")
    state, slot = DecodeState.init(PageTable.init(1, 2, 3, 5)).reserve_slot(0)
    with pytest.raises(Exception, match="Out of free pages"):
        jax.block_until_ready(state.allocate_for_seq(row([slot] * 4), row(range(4))))


def test_recording_tokens_with_stops_limits_and_repeated_slots():
    update, random = both(lambda state, *x: state.update_tokens(*x)), np.random.default_rng(0)
    finished = 0
    for _ in range(40):
        slots = random.choice([0, 1, 2, 3, 4, INVALID], size=8)
        scores = hax.named(np.float32(random.normal(size=8)), "position")
        new = row(random.integers(3, size=8)), row(slots), scores, random.integers(9)
        ours, stock = update(random_state(random), *new)
        assert_equal(ours, stock)
        finished += stock.finished.array.sum()
    assert 20 < finished < 100


def test_starting_sequences_equals_levanters_with_the_parents_first():
    from levanter.inference import engine as levanter

    from levattn.plugin.engine import tables

    engine = engines.engine(16, page_size=4, max_seqs=8)
    lengths, stock = [(8, 2), (3, 1), (5, 3)], levanter._apply_prefill_work.levattn_stock
    work = engine._prefill_prompts(
        [engines.request(engines.prompt(n), 3, k, [[n, k]], seed=n) for n, k in lengths]
    )
    ours, expected = (
        jax.jit(start, static_argnums=0)(stock, engine.gen_state, work).decode_state
        for start in (tables.start_sequences, tables.start_parents_first)
    )
    assert_equal(ours, expected)


@pytest.mark.parametrize("step", [0, 0.5, 1e9], ids=["distinct", "tied", "all equal"])
def test_the_nucleus(step):
    random = np.random.default_rng(0)
    logits = random.normal(size=(48, 500)) * random.choice([0.1, 3, 40], size=(48, 1))
    logits = np.round(logits / step) * step if step else logits - 7
    logits[::5, ::3] = -np.inf
    top_ps = hax.named(np.float32(np.resize([0, 1e-5, 0.3333, 0.9111, 0.9501, 2], 48)), "position")
    logits = hax.named(np.float32(logits), ("position", "vocab"))
    ours, stock = (x.array for x in both(Sampler()._apply_top_p)(logits, top_ps))
    # At a top_p of 1 the cut lies where a token weighs less than the sum's rounding.
    differs = np.asarray(ours != stock)
    assert not differs[top_ps.array < 1].any()
    assert (jax.nn.softmax(logits.array) * differs).sum(1).max() < 2e-6


def test_no_step_sorts_the_vocabulary():
    sample = lambda x: Sampler()(hax.named(x, "vocab"), 1.0, top_ps=0.9, key=jax.random.key(0))
    assert " sort[" in str(jax.make_jaxpr(sample)(jnp.ones(9)))
    levattn.enable("auto")
    assert " sort[" not in str(jax.make_jaxpr(sample)(jnp.ones(9)))


def test_the_place_that_levanter_takes_for_none_is_written():
    levattn.enable("auto")
    state, slot = DecodeState.init(PageTable.init(20_000, 1, 128, 2)).reserve_slot(0)
    held = hax.named(np.int32(np.arange(20_000) < INVALID // 128), "page")
    table = dataclasses.replace(state.page_table, page_ref_counts=held)
    _, batch = dataclasses.replace(state, page_table=table).allocate_for_seq(
        row([slot] * 2, 3), row([0, 1], 3)
    )
    pages, slots = (x.array.tolist() for x in batch.pages_and_slots())
    assert (pages, slots) == ([15_625, 15_625, INVALID], [0, 1, INVALID])

"""The fused backward kernel's schedule, run on the host.

A block waits for the shares of a sum that rank below its own. That cannot deadlock if they all
exist, and belong to items that left the queue earlier or to earlier steps of those that run now.
"""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

PLACE = ("batch", "head", "key_tile", "query_tile")
FIELDS = ("item", "sum", "rank", "first", "last", *PLACE, "step")
NONE, OF_KEYS, ALL = range(3)
ONE_WAVE = 0
"""In place of a number of blocks."""


@pytest.fixture(scope="module")
def list_shares(tmp_path_factory):
    here, library = Path(__file__), tmp_path_factory.mktemp("schedule") / "schedule.so"
    options = ["-std=c++20", "-shared", "-fPIC", f"-I{here.parents[2] / 'csrc'}", "-o", library]
    subprocess.run(
        [os.environ.get("CXX", "c++"), *options, here.with_name("fused_schedule.cc")], check=True
    )
    compiled = ctypes.CDLL(library).list_shares

    def run(visits, query_tiles, heads=1, kv_heads=1, blocks=1, keeps_sums=NONE):
        """A row of FIELDS for each share, in the queue's order. Closes the gaps in `visits`."""
        batch, key_tiles, _ = visits.shape
        shape = np.int32([batch, 0, 0, heads, kv_heads, 0, 0])
        table = np.empty((batch * heads * key_tiles * (query_tiles + 1), len(FIELDS)), np.int32)
        tiles = query_tiles, key_tiles, visits.ctypes
        count = compiled(shape.ctypes, *tiles, blocks, keeps_sums, table.ctypes, len(table))
        assert count <= len(table)
        return table[:count]

    return run


@st.composite
def rising_visits(draw):
    """[batch, key_tiles, 2] ranges of query tiles, some empty and some with gaps between them."""
    batch, key_tiles = draw(st.integers(1, 3)), draw(st.integers(1, 40))
    query_tiles, reach = draw(st.integers(1, 300)), draw(st.sampled_from([1, 5, 50, 300]))
    random = np.random.default_rng(draw(st.integers(0, 99)))
    begins = np.sort(random.integers(0, query_tiles + 1, (batch, key_tiles)))
    begins[:, 0] = 0
    ends = np.minimum(begins + random.integers(0, reach + 1, begins.shape), query_tiles)
    if draw(st.booleans()):  # the first row hides nothing
        begins[0], ends[0] = 0, query_tiles
    return query_tiles, np.stack([begins, np.maximum.accumulate(ends, 1)], -1).astype(np.int32)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    drawn=rising_visits(),
    kv_heads=st.integers(1, 5),
    group=st.sampled_from([1, 2, 3, 4, 6, 7, 8]),
    blocks=st.sampled_from([ONE_WAVE, 1, 7, 114, 132]),
    keeps_sums=st.sampled_from([NONE, OF_KEYS, ALL]),
)
def test_all_work_is_done_once_and_waits_only_for_earlier_work(
    list_shares, drawn, kv_heads, group, blocks, keeps_sums
):
    query_tiles, wanted = drawn
    (batch, key_tiles, _), heads, visits = wanted.shape, kv_heads * group, wanted.copy()
    table = list_shares(visits, query_tiles, heads, kv_heads, blocks, keeps_sums)
    shares = dict(zip(FIELDS, table[np.lexsort((table[:, 2], table[:, 1]))].T, strict=True))

    steps = shares["query_tile"] >= 0
    done = np.zeros((batch, heads, key_tiles, query_tiles), int)
    np.add.at(done, tuple(shares[name][steps] for name in PLACE), 1)
    tiles = np.arange(query_tiles)
    assert (done == ((visits[..., :1] <= tiles) & (tiles < visits[..., 1:]))[:, None]).all()
    assert (visits[..., 1] >= wanted[..., 1]).all()

    sums, starts, sizes = np.unique(shares["sum"], return_index=True, return_counts=True)
    assert len(sums) == batch * (heads * query_tiles + kv_heads * key_tiles), (
        "every tile is written"
    )
    place = np.arange(len(table)) - np.repeat(starts, sizes)
    assert (shares["rank"] == np.repeat(shares["rank"][starts], sizes) + place).all()
    hides_nothing = (visits == [0, query_tiles]).all((1, 2))[shares["batch"]]
    may_rotate = blocks == ONE_WAVE and keeps_sums != ALL and key_tiles <= min(query_tiles, 32)
    rotates = may_rotate & hides_nothing & steps
    order = np.where(rotates, shares["step"], shares["item"])
    assert (np.diff(order)[place[1:] > 0] > 0).all()
    assert (np.abs(np.diff(shares["item"]))[(place[1:] > 0) & rotates[1:]] < key_tiles).all()
    assert (shares["first"] == (place == 0)).all()
    kept = keeps_sums >= np.where(steps, ALL, OF_KEYS)
    assert (shares["last"] == ((place == np.repeat(sizes, sizes) - 1) & ~kept)).all()


def first_steps(list_shares, ends):
    """The query tile at which each key tile starts, in a causal row with these ends of visits."""
    visits = np.int32([[(2 * tile, end) for tile, end in enumerate(ends)]])
    shares = dict(zip(FIELDS, list_shares(visits, int(ends[-1])).T, strict=True))
    return shares["query_tile"][np.unique(shares["key_tile"], return_index=True)[1]]


def test_in_documents_every_key_tile_starts_at_its_last_queries(list_shares):
    ends = np.repeat([6, 9, 24], [2, 2, 8])
    assert (first_steps(list_shares, ends) == ends - 1).all()


def test_under_a_window_neighbours_start_together(list_shares):
    ends = np.minimum(2 * np.arange(40) + 10, 80)
    sliding = first_steps(list_shares, ends)[ends < 80]
    assert len(set(sliding)) == len(sliding) // 5  # a query tile lies in five ranges


def test_on_a_long_row_only_the_last_items_are_cut_to_one_head(list_shares):
    begins = 2 * np.arange(512)
    visits = np.stack([begins, np.minimum(begins + 22, 1024)], -1).astype(np.int32)[None]
    shares = dict(zip(FIELDS, list_shares(visits, 1024, 20, 5, blocks=132).T, strict=True))
    steps = np.bincount(shares["item"][shares["query_tile"] >= 0])
    last_long = np.flatnonzero(steps > 22)[-1]
    assert 132 * 88 / 4 < steps[last_long + 1 :].sum() < 132 * 88

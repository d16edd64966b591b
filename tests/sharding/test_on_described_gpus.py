"""Context parallelism as XLA compiles it for H100s: its schedule and its memory."""

import functools
import re

import pytest

from support import described_gpu
from support.meshes import lower_row, make_mesh

ROWS = {  # tokens, heads and key heads, the shards, and the strategy
    "whole": ((65536, 32, 8), 1, "auto"),
    "two": ((65536, 32, 8), 2, "heads"),
    "eight": ((65536, 32, 8), 8, "heads"),
    "gathered": ((65536, 20, 5), 8, "gather"),
    "ungrouped whole": ((65536, 8, 8), 1, "auto"),
    "ungrouped gathered": ((65536, 8, 8), 8, "gather"),
    "long whole": ((131072, 20, 5), 1, "auto"),
    "long four": ((131072, 20, 5), 4, "heads"),
    "longest whole": ((262144, 32, 8), 1, "auto"),
    "windowed": ((262144, 32, 8), 4, "halo"),
}


def program(name):
    shape, shards, strategy = ROWS[name]
    mesh = make_mesh(described_gpu.devices(shards), context=shards)
    window = 512 if shape[0] == 262144 else None
    lowered = lower_row(mesh, *shape, causal=True, window=window, context_strategy=strategy)
    return described_gpu.Program(lowered.compile())


@pytest.fixture(scope="module")
def programs():
    compiled = described_gpu.compile_in_a_child(*(functools.partial(program, x) for x in ROWS))
    return dict(zip(ROWS, compiled, strict=True))


@pytest.mark.parametrize(("name", "rounds"), [("two", 4), ("eight", 2), ("gathered", 5)])
def test_all_but_the_first_and_last_transfers_run_beside_a_kernel(programs, name, rounds):
    bare, one_pass = r"(S|\[\])+", rf"(\[K\]){{{rounds}}}"
    assert re.fullmatch(f"({bare}{one_pass}){{2}}{bare}", programs[name].schedule())


@pytest.mark.parametrize(
    ("name", "alone", "most"),
    [
        ("two", "whole", 0.7),
        ("eight", "whole", 0.25),
        ("ungrouped gathered", "ungrouped whole", 0.4),
        ("long four", "long whole", 0.45),
        ("windowed", "longest whole", 0.3),
    ],
)
def test_shards_save_memory(programs, name, alone, most):
    print(f"{programs[name].bytes / programs[alone].bytes:.2f}")
    assert programs[name].bytes <= most * programs[alone].bytes

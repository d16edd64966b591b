"""How the benchmarks time a call. It imports no levattn, so that it serves any build."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

SECONDS_A_ROUND = 0.06

Attend = Callable[[dict[str, jax.Array], dict[str, Any]], jax.Array]
"""A function of the arrays to differentiate, and of the others."""
Timer = Callable[[int], float]
"""Makes that many calls, and gives the seconds that each took."""


def both_passes(attend: Attend) -> Any:
    @jax.jit
    def run(floats: Any, arrays: Any, d_out: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda floats: attend(floats, arrays), floats)
        return out, pull_back(d_out)[0]

    return run


def timer(call: Callable[[], Any]) -> Timer:
    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    return seconds_each


@contextlib.contextmanager
def started(command: list[str], **variables: str) -> Iterator[Callable[..., str]]:
    """Runs a contender in a process of its own. Gives a function that sends it a line of its
    arguments, if it has any, and reads a line back."""
    pipe, env = subprocess.PIPE, os.environ | variables
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as child:

        def ask(*words: object) -> str:
            if words:
                print(*words, file=child.stdin, flush=True)
            return child.stdout.readline().strip() or sys.exit(f"{' '.join(command)} has failed.")

        yield ask


def asked(ask: Callable[..., str], workload: str) -> Timer:
    """For a process that answers `WORKLOAD COUNT` with the seconds of a call."""
    return lambda count: float(ask(workload, count))


def take_turns(timers: dict[str, Timer], rounds: int = 6, pause: float = 0) -> dict[str, float]:
    """Each one's median seconds. They take turns, as speed drifts with heat and load.

    The order changes, as a GPU at its power limit is faster for a while after a frugal contender.
    """
    names, draw = list(timers), random.Random(0)
    counts = {name: 1 + int(SECONDS_A_ROUND / timers[name](1)) for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        names = names[::-1] if turn % 2 else draw.sample(names, len(names))
        for name in names:
            time.sleep(pause)
            seconds[name].append(timers[name](counts[name]))
    return {name: statistics.median(times) for name, times in seconds.items()}

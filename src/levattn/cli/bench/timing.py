"""Times a trial on one implementation, and checks its results."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from levattn.backends.runner import Runner
from levattn.cli.bench import stock
from levattn.machines import detection

_BATCHES = 5
_SECONDS_A_BATCH = 0.1


def measure(trial: Any, runner: Runner | None) -> dict[str, Any]:
    """With no runner, of stock Levanter. The error is the largest in the output or a gradient."""
    p = trial.problem
    # Each gets its arrays as its users have them, and the change of layout is not timed.
    attend, layout = (
        (functools.partial(trial.attend, runner), lambda x: x) if runner else stock.FOR[type(p)]
    )
    placed = layout(jax.device_put(trial.arguments))
    compiled = trial.program(attend).lower(*placed).compile()
    found = {
        "milliseconds": 1000 * seconds_a_call(lambda: compiled(*placed)),
        "scratch_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }
    if runner is None and getattr(p, "dropout_rate", None):  # it drops other weights than we do
        return found | {"error": None, "within_tolerance": None}
    tf32 = detection.current().platform != "cpu" and p.precision is None
    deviations = trial.deviations(lambda *x: layout(compiled(*layout(x))), tf32).values()
    error = float(np.max([deviation.error for deviation in deviations]))
    return found | {"error": error, "within_tolerance": all(d.ok for d in deviations)}


def seconds_a_call(call: Callable[[], Any]) -> float:
    """The median over batches of calls."""

    def seconds_each(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    seconds_each(1)  # the first call loads kernels and allocates
    count = 1 + int(_SECONDS_A_BATCH / seconds_each(1))
    return statistics.median(seconds_each(count) for _ in range(_BATCHES))

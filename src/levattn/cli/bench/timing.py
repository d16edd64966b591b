"""Times a trial on one implementation, and checks its results."""

import functools
from typing import Any

import jax
import numpy as np

from levattn.backends.runner import Runner
from levattn.cli.bench import stock
from levattn.machines import detection
from levattn.trials import running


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
        "milliseconds": 1000 * running.race([lambda: compiled(*placed)])[0],
        "scratch_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }
    if runner is None and getattr(p, "dropout_rate", None):  # it drops other weights than we do
        return found | {"error": None, "within_tolerance": None}
    tf32 = detection.current().platform != "cpu" and p.precision is None
    deviations = trial.deviations(lambda *x: layout(compiled(*layout(x))), tf32).values()
    error = float(np.max([deviation.error for deviation in deviations]))
    return found | {"error": error, "within_tolerance": all(d.ok for d in deviations)}

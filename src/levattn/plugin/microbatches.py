"""Levanter first traces the whole batch, only to size its accumulators. That call never runs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from levattn import serve
from levattn.machines import detection
from levattn.plugin.unknowns import UPGRADE


def microbatched(stock: Any, fn: Callable[..., Any], *options: Any, **named: Any) -> Any:
    if stock(fn, *options, **named) is fn:  # one microbatch holds it all
        return fn

    @functools.wraps(fn)
    def accumulate(*args: Any, **kwargs: Any) -> Any:
        traces = 0

        def trace(*args: Any, **kwargs: Any) -> Any:
            nonlocal traces
            traces += 1
            with serve.dry_run(detection.current()) if traces == 1 else contextlib.nullcontext():
                return fn(*args, **kwargs)

        result = stock(trace, *options, **named)(*args, **kwargs)
        if traces == 1:  # so the dry run would be executed
            raise RuntimeError(f"This Levanter release microbatches in a new way. Fix: {UPGRADE}")
        return result

    return accumulate

"""A `custom_jvp` whose rule is still there after a `scan` has been differentiated once."""

from collections.abc import Callable
from typing import Any

import jax


def with_jvp(function: Callable[..., Any], rule: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """`function`, with `rule(primals, tangents)` for its derivative.

    To hoist what a loop does not change, JAX opens the `custom_jvp` calls in it and drops their
    rules. It opens the outer one here. It leaves a checkpoint whole, so the inner one stays.
    """
    inner = jax.custom_jvp(function)
    outer = jax.custom_jvp(jax.checkpoint(inner, prevent_cse=False))
    inner.defjvp(rule)
    outer.defjvp(rule)
    return outer

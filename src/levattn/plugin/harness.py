"""Lets the evaluation harness reach its engine. In Levanter 0.2.227 it stops on a missing name."""

from typing import Any


def generate_until(stock: Any, harness: Any, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(harness, "compute_axis_resources"):
        harness.compute_axis_resources = harness.axis_resources
    return stock(harness, *args, **kwargs)

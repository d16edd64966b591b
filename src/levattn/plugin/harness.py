"""Lets the evaluation harness reach its engine. In Levanter 0.2.227 it stops on a missing name."""

import sys


def mend() -> None:
    for name in ("levanter.eval_harness", "__main__"):
        harness = getattr(sys.modules.get(name), "LevanterHarnessLM", None)
        if harness is not None and not hasattr(harness, "compute_axis_resources"):
            harness.compute_axis_resources = _AxisResources()


class _AxisResources:
    """Unlike a property, it gives way to a release that sets the attribute itself."""

    def __get__(self, harness: object, _: type | None = None) -> object:
        return getattr(harness, "axis_resources", self)

"""A pytest plugin. CI runs a fixed share of the long sweeps, and `--thorough` runs all of them.

@pytest.mark.sampled     every third of a test's cases; with `but="flash"`, all of that backend's;
                         with `every=6`, every sixth
@pytest.mark.thorough    none of them
examples(60)             a third of a property test's examples
"""

from collections import Counter

import pytest

_STRIDE = 3
_is_thorough = False


def examples(count):
    return count if _is_thorough else count // _STRIDE


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every case of the long sweeps")


def pytest_configure(config):
    global _is_thorough
    _is_thorough = config.getoption("thorough")
    config.addinivalue_line(
        "markers", "sampled(but, every): a share of its cases, or all with --thorough"
    )
    config.addinivalue_line("markers", "thorough: runs only with --thorough")


@pytest.hookimpl(trylast=True)  # after -k, so that a case which is asked for by name runs
def pytest_collection_modifyitems(config, items):
    seen = Counter()

    def is_kept(item):
        if item.get_closest_marker("thorough"):
            return False
        if not (mark := item.get_closest_marker("sampled")):
            return True
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        seen[sweep := (item.path, item.originalname, backend)] += 1
        return seen[sweep] % mark.kwargs.get("every", _STRIDE) == 1 or backend == mark.kwargs.get(
            "but", ""
        )

    if not _is_thorough:
        kept = {item: is_kept(item) for item in items}
        config.hook.pytest_deselected(items=[item for item in items if not kept[item]])
        items[:] = [item for item in items if kept[item]]

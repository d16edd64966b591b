"""Set-up for the whole suite. It imports no Levanter or hypothesis: a GPU host may lack them."""

import contextlib
import ctypes
import os
import tempfile

import pytest
from numpy.linalg import _umath_linalg

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# On a busy machine, BLAS threads make the oracle's small products 30 times slower. It is too late
# for OPENBLAS_NUM_THREADS, as a pytest plugin has loaded NumPy.
with contextlib.suppress(AttributeError):  # another BLAS
    ctypes.CDLL(_umath_linalg.__file__).scipy_openblas_set_num_threads64_(1)

# Left alone, Levanter contacts wandb, the Hugging Face hub and a cloud metadata server.
_marin_prefix = tempfile.TemporaryDirectory(prefix="levattn-tests-")
os.environ["MARIN_PREFIX"] = _marin_prefix.name
os.environ["WANDB_MODE"] = "disabled"
os.environ.setdefault("HF_HUB_OFFLINE", "1")

pytest.register_assert_rewrite("cases")


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run the tests that need many GB")


def pytest_configure(config):
    config.addinivalue_line("markers", "huge: needs tens of GB; runs only with --huge")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("huge") and not config.getoption("--huge"):
            item.add_marker(pytest.mark.skip(reason="needs tens of GB: pass --huge"))


def pytest_unconfigure():
    _marin_prefix.cleanup()

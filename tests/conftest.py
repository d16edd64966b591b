"""Set-up for the whole suite. It imports no Levanter or hypothesis: a GPU host may lack them."""

import contextlib
import ctypes
import functools
import os
import runpy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from numpy.linalg import _umath_linalg

from levattn import decision_log, settings
from levattn.backends.derivatives import Route

jax.config.update("jax_num_cpu_devices", 4)

# The suite spends its time compiling small programs, which XLA's older CPU emitters do three times
# as fast. Child processes inherit this.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true "
    f"--xla_cpu_parallel_codegen_split_count=1 {os.environ.get('XLA_FLAGS', '')}"
)

_START_UP = Path(__file__).parent / "support/start_up"
runpy.run_path(str(_START_UP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(_START_UP)]))

os.environ.pop(settings.VARIABLE, None)

# Each variant's probe compiles a program, and a failed one would stand in for a test's own failure.
# The tests of the probe, and of installs, turn it on again.
os.environ["LEVATTN_SKIP_PROBE"] = "1"
os.environ["LEVATTN_TIMING"] = "off"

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

# Haliax's GPU kernel for mixtures of experts calls `pl.dot`, which JAX 0.11.2 refuses.
os.environ.setdefault("RAGGED_DOT_IMPL", "xla")

pytest.register_assert_rewrite("support.cases")
pytest_plugins = ["support.effort", "support.stand_ins"]

ON_REQUEST = {
    "huge": "needs tens of GB",
    "hub": "downloads a model",
    "meshes": "trains for minutes",
    "ranks": "starts several processes on one GPU, or on the CPU",
}
"""Markers of the tests that run only with the option of the same name."""


def pytest_addoption(parser):
    for name, cost in ON_REQUEST.items():
        parser.addoption(f"--{name}", action="store_true", help=f"also run each test that {cost}")
    parser.addoption("--as-large", action="store_true", help="small calls take large ones' kernels")


def pytest_configure(config):
    for name, cost in ON_REQUEST.items():
        config.addinivalue_line("markers", f"{name}: {cost}; runs only with --{name}")


SHARE_THE_ORACLE = ("test_conformance", "test_cudnn", "test_flash_cpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # Under `--dist loadgroup` a file stays in one worker, as its tests share what they compile.
        group = "cases" if item.path.stem in SHARE_THE_ORACLE else item.path.stem
        if config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group))
        for name, cost in ON_REQUEST.items():
            if item.get_closest_marker(name) and not config.getoption(name):
                item.add_marker(pytest.mark.skip(reason=f"{cost}: pass --{name}"))


def pytest_unconfigure():
    _marin_prefix.cleanup()


@pytest.fixture(scope="session", autouse=True)
def quick_parsers():
    """For each field of each parser, draccus reads the class's source to find the help."""
    if docstring := sys.modules.get("draccus.wrappers.docstring"):
        docstring.get_attribute_docstring = functools.cache(docstring.get_attribute_docstring)


@pytest.fixture(autouse=True)
def as_large(request):
    if request.config.getoption("as_large"):
        resized, monkeypatch = Route.resized, request.getfixturevalue("monkeypatch")
        monkeypatch.setattr(Route, "resized", lambda *x: replace(resized(*x), as_large=True))


@pytest.fixture(autouse=True)
def clean_slate():
    """No test sees what another has enabled or logged."""
    decision_log.reset()
    yield
    settings.enable(None)
    settings.expect_run(None)
    decision_log.reset()


@pytest.fixture
def devices():
    if len(found := jax.devices()) < 4:
        assert found[0].platform != "cpu", "JAX was started before conftest.py was read"
        pytest.skip("needs 4 devices")
    return found[:4]


@pytest.fixture(autouse=True)
def quick_compiles():
    """The tests compile many tiny programs, and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)

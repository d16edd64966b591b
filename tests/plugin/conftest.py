import contextlib

import jax
import pytest

from levattn import decision_log, request

# It is too late if another test module has started JAX; the `devices` fixture then says so.
with contextlib.suppress(RuntimeError):
    jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(autouse=True)
def clean_slate():
    """No test sees what another has enabled or logged."""
    decision_log.reset()
    yield
    request.set_settings(request.Settings())
    decision_log.reset()


@pytest.fixture
def devices():
    found = jax.devices()
    if found[0].platform != "cpu" and len(found) < 4:
        pytest.skip("needs 4 devices")
    assert len(found) >= 4, "JAX was started before tests/plugin/conftest.py was read"
    return found[:4]


@pytest.fixture(autouse=True)
def quick_compiles():
    """These tests compile many tiny programs, and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)

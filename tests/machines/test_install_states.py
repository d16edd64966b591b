"""Broken installs that a CPU can show for real, and the probe that finds the rest."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import levattn
from levattn import decision_log
from levattn.backends import flash
from levattn.backends.reference import passes as reference
from levattn.backends.runner import Runner
from levattn.machines import described, detection
from levattn.selection import probe
from levattn.trials import dense
from support import installs

Q = jax.ShapeDtypeStruct((1, 16, 1, 64), jnp.bfloat16)

ATTEND_AND_REPORT = """
    import jax, levattn
    from levattn.machines import detection

    q = jax.ShapeDtypeStruct((1, 16, 1, 64), "float32")
    out = jax.eval_shape(lambda q: levattn.attention(q, q, q, backend="cudnn,auto"), q)
    print(out.shape, detection.current().build)
    """

ONE_H100 = """
    NVMLError = OSError
    nvmlInit = nvmlShutdown = lambda: None
    nvmlDeviceGetCount = lambda: 1
    nvmlDeviceGetHandleByIndex = lambda index: index
    nvmlDeviceGetName = lambda handle: "NVIDIA H100"
    nvmlSystemGetDriverVersion = lambda: "580.65.06"
    """


def test_import_works_even_without_jax(tmp_path):
    installs.write(tmp_path, {"jax.py": "raise RuntimeError('jaxlib is too old')"})
    result = installs.python(
        "import levattn.request, levattn.objection; print(dir(levattn))",
        installs.first_on_path(tmp_path),
    )
    assert "attention" in result.stdout


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (None, "absent=True"),
        (lambda good: b"not a library" * 99, "invalid ELF header"),
        (lambda good: good[:8192], "SIGBUS"),
    ],
    ids=["absent", "garbage", "truncated"],
)
def test_attention_survives_a_broken_module(tmp_path, damage, words):
    env = installs.copy_without_module(tmp_path)
    if damage:
        if installs.compiled_module() is None:
            pytest.skip("needs a built module to damage")
        good = installs.compiled_module().read_bytes()
        (tmp_path / "levattn" / installs.MODULE_FILE).write_bytes(damage(good))
    output = installs.python(ATTEND_AND_REPORT, env).stdout
    assert output.startswith("(1, 16, 1, 64) LoadFailure") and words in output


def test_the_build_is_recorded():
    here = detection.current()
    if installs.compiled_module() is None:
        pytest.skip("needs a built module")
    assert (0, 1) <= here.build.ffi_version <= here.ffi_version
    assert here.build.cuda == bool(here.build.architectures) == bool(here.build.toolkit)


@pytest.mark.parametrize(
    ("plugin", "variables", "words"),
    [
        (False, {}, 'CUDA plugin is not installed. Fix: pip install "jax[cuda13]=='),
        (True, {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS is 'cpu'. Fix: unset JAX_PLATFORMS"),
        (True, {"CUDA_VISIBLE_DEVICES": ""}, "Fix: unset CUDA_VISIBLE_DEVICES"),
    ],
    ids=["no-plugin", "platforms", "hidden"],
)
def test_a_gpu_that_jax_does_not_use_is_reported(tmp_path, plugin, variables, words):
    if detection.cuda_plugin():
        pytest.skip("here test_gpu_install_states.py hides the real plugin")
    installs.write(tmp_path, {"pynvml.py": ONE_H100})
    if plugin:
        installs.write(tmp_path, {"jax_cuda13_plugin/__init__.py": ""})
    env = installs.first_on_path(tmp_path) | {"JAX_PLATFORMS": None}
    log = installs.python(ATTEND_AND_REPORT, env | variables).stderr
    assert "JAX runs on the CPU, not on this machine's NVIDIA H100" in log and words in log


@pytest.fixture
def fake_flash(monkeypatch):
    """Puts other passes in the kernel's place, on an H100 that has no cuDNN."""
    machine = dataclasses.replace(described.MACHINES["h100"], cudnn_version=None)
    monkeypatch.setattr(detection, "current", lambda: machine)
    monkeypatch.delenv(probe.OFF_SWITCH, raising=False)

    def install(passes):
        for name, step in (
            {"forward": reference.forward, "backward": reference.backward} | passes
        ).items():
            for each in flash.DENSE:
                monkeypatch.setitem(vars(each), name, step)
        Runner.attend.clear_cache()

    probe._error.cache_clear()
    decision_log.reset()
    yield install
    Runner.attend.clear_cache()
    probe._error.cache_clear()


def decide(backend="auto"):
    """In the middle of a trace that has a mesh."""
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:1], "data")):
        jax.jit(jax.grad(lambda q: levattn.attention(q, q, q, backend=backend).sum())).trace(Q)
    return decision_log.decisions()[-1]


def test_a_sound_backend_is_probed_once(fake_flash):
    lengths = []

    def backward(problem, *rest):
        lengths.append(problem.q_len)
        return reference.backward(problem, *rest)

    fake_flash({"backward": backward})
    assert decide().backend == decide("flash").backend == "flash"
    assert lengths.count(128) == len(dense.PROBED) and lengths[0] == 128 and 16 in lengths


def unregistered(problem, machine, operands):
    call = jax.ffi.ffi_call(
        "levattn_missing", jax.ShapeDtypeStruct(operands.q.shape, problem.dtype)
    )
    return reference.forward(problem, machine, operands._replace(q=call(operands.q)))


def wrong_gradient(*arguments):
    found = reference.backward(*arguments)
    return found | {"k": 0 * found["k"]}


def no_backward(*_):
    raise RuntimeError("libnvrtc.so.13:\n  cannot open shared object file")


@pytest.mark.parametrize(
    ("passes", "words"),
    [
        ({"forward": unregistered}, "its custom call is not registered for cuda .*levattn_missing"),
        ({"backward": wrong_gradient}, "the gradient of k is off by"),
        ({"backward": no_backward}, "RuntimeError: libnvrtc.so.13: cannot open shared object file"),
    ],
)
def test_a_failed_probe_becomes_an_objection_that_quotes_it(fake_flash, passes, words):
    fake_flash(passes)
    with pytest.raises(levattn.BackendUnavailableError, match=f"flash: .*{words}.*Fix: ") as error:
        decide("flash")
    decision = decide()
    assert decision.backend == "reference"
    assert str(error.value).splitlines()[1] in str(decision)


def test_the_probe_can_be_switched_off(fake_flash, monkeypatch):
    fake_flash({"backward": wrong_gradient})
    monkeypatch.setenv(probe.OFF_SWITCH, "1")
    assert decide().backend == "flash"

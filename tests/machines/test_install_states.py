"""Broken installs that a CPU can show for real."""

import pytest

from levattn.machines import detection
from support import installs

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
    nvmlDeviceGetCudaComputeCapability = lambda handle: (9, 0)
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
@pytest.mark.sampled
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
@pytest.mark.sampled
def test_a_gpu_that_jax_does_not_use_is_reported(tmp_path, plugin, variables, words):
    if detection.cuda_plugin():
        pytest.skip("here test_gpu_install_states.py hides the real plugin")
    installs.write(tmp_path, {"pynvml.py": ONE_H100})
    if plugin:
        installs.write(tmp_path, {"jax_cuda13_plugin/__init__.py": ""})
    env = installs.first_on_path(tmp_path) | {"JAX_PLATFORMS": None}
    log = installs.python(ATTEND_AND_REPORT, env | variables).stderr
    assert "JAX runs on the CPU, not on this machine's NVIDIA H100" in log and words in log

"""Install states on a real GPU, each in a new process. Run with `pytest -n 6` to save time.

The CPU-only build is made here, unless LEVATTN_CPU_MODULE names one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from levattn.machines import detection
from support import installs

SOURCE = Path(__file__).parents[2]

ATTEND = """
    import jax, levattn

    q = jax.numpy.ones((1, 128, 2, 64), "bfloat16")
    dq = jax.jit(jax.grad(lambda q: levattn.attention(q, q, q, causal=True).sum()))(q)
    assert jax.numpy.isfinite(dq).all()
    """


@pytest.fixture(autouse=True)
def hopper():
    if detection.current().compute_capability != (9, 0):
        pytest.skip("needs a Hopper GPU")


def decision(env=None, preamble=""):
    log = installs.python(f"{preamble}\nif True:{ATTEND}", env).stderr
    print(log)
    return log


def test_a_sound_install_passes_doctor():
    result = installs.run("-m", "levattn", "doctor", "--require", "flash", "--require", "cudnn")
    print(result.stdout)
    assert result.returncode == 0 and "NVIDIA driver" in result.stdout


@pytest.mark.parametrize("backend", ["flash", "cudnn"])
def test_the_probe_adds_at_most_five_seconds(backend):
    program = f"""
        import time, jax
        from levattn import request
        from levattn.machines import detection
        from levattn.problem import LLAMA_LAYER
        from levattn.selection import choice, probe

        machine = detection.current()
        jax.numpy.ones(1).block_until_ready()  # a run has started the GPU by now
        start = time.perf_counter()
        question = choice.Question(LLAMA_LAYER, request.parse({backend!r}))
        assert not (decision := probe.select_sound(question, machine)).passed_over, decision
        print(time.perf_counter() - start)
        """
    seconds = float(installs.python(program).stdout)
    print(f"the {backend} probe took {seconds:.2f} s")
    assert seconds <= 5


def test_timing_puts_cudnn_above_the_ampere_kernel_and_is_kept(tmp_path):
    program = """
        import jax, levattn

        q, k = (jax.ShapeDtypeStruct((4, 4096, heads, 128), "bfloat16") for heads in (32, 8))
        jax.eval_shape(lambda q, k: levattn.attention(q, k, k, causal=True), q, k)
        """
    env = {"LEVATTN_GPU_KERNEL": "ampere", "LEVATTN_CACHE_DIR": str(tmp_path)}
    first, again = (installs.python(program, env | {"LEVATTN_TIMING": "on"}).stderr for _ in "12")
    print(first)
    assert "using cudnn" in first and "its ampere kernel was slower" in first
    assert first.split("timed on this card: ")[1] == again.split("timed on this card: ")[1]
    assert "using flash" in installs.python(program, env | {"LEVATTN_TIMING": "auto"}).stderr


def test_no_module(tmp_path):
    log = decision(installs.copy_without_module(tmp_path))
    assert "using cudnn" in log and "is not installed" in log and "pip install" in log


def test_a_cpu_only_build(tmp_path):
    module = os.environ.get("LEVATTN_CPU_MODULE") or build_without_cuda(tmp_path / "build")
    env = installs.copy_without_module(tmp_path)
    shutil.copy(module, tmp_path / "levattn" / installs.MODULE_FILE)
    log = decision(env)
    assert "using cudnn" in log and "built without CUDA" in log


def build_without_cuda(folder):
    pybind11 = pytest.importorskip("pybind11")
    cmake = shutil.which("cmake") or pytest.skip("needs cmake, or LEVATTN_CPU_MODULE")
    defines = [
        "-DLEVATTN_CUDA=OFF",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
    ]
    subprocess.run([cmake, "-S", SOURCE, "-B", folder, *defines], check=True)
    subprocess.run([cmake, "--build", folder, "--parallel"], check=True)
    return folder / installs.MODULE_FILE


def test_a_build_that_records_another_architecture():
    preamble = (
        "from levattn import _native; info = _native.build_info(); "
        "_native.build_info = lambda: info | {'architectures': ['100a']}"
    )
    log = decision(preamble=preamble)
    assert "using cudnn" in log
    assert "built for sm_100a with CUDA" in log and "(sm_90) with driver" in log


def test_handlers_that_are_not_registered():
    log = decision(preamble="from levattn import _native; _native.handlers = lambda platform: {}")
    assert "using cudnn" in log and "custom call is not registered for cuda" in log


def test_jax_without_its_cuda_plugin():
    hidden = ["jax_plugins", "jax_cuda12_plugin", "jax_cuda13_plugin"]
    log = decision(
        {"JAX_PLATFORMS": None}, f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    )
    assert "JAX runs on the CPU" in log and "CUDA plugin is not installed" in log


def test_cudnn_gives_equal_bits_under_xlas_flag():
    suite = str(SOURCE / "tests/backends/test_conformance.py")
    result = installs.run(
        *("-m", "pytest", suite, "-k", "cudnn and equal_bits and 128"),
        env={"XLA_FLAGS": "--xla_gpu_exclude_nondeterministic_ops=true"},
    )
    assert "1 passed" in result.stdout, result.stdout

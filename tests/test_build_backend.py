"""What `pip install` fetches to build the GPU kernels."""

import runpy
from pathlib import Path

import pytest

pytest.importorskip("scikit_build_core")
BACKEND = runpy.run_path(Path(__file__).parents[1] / "build_backend/levattn_build.py")


@pytest.mark.parametrize(
    ("switch", "has_nvcc", "has_driver", "headers", "compiler"),
    [
        ("", False, True, True, True),
        ("", True, True, True, False),
        ("", True, False, True, False),
        ("", False, False, False, False),
        ("off", True, True, False, False),
        ("WHEELS", True, False, True, True),
    ],
)
def test_a_driver_with_no_toolkit_gets_a_compiler(switch, has_nvcc, has_driver, headers, compiler):
    wanted = " ".join(BACKEND["gpu_requirements"](switch, has_nvcc, has_driver))
    assert ("cudnn-frontend" in wanted, "nvcc" in wanted) == (headers, compiler)

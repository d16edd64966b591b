"""The checks of `doctor`, which runs each as `python -m levattn.cli.doctor.checks NAME`.

Imports are late, so that a library which fails takes down only the finding that needs it.
"""

import dataclasses
import functools
import importlib.metadata
import inspect
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator

from levattn.cli import OUR_BACKENDS, doctor
from levattn.cli.doctor import transformer_engine
from levattn.cli.doctor.finding import Finding
from levattn.objection import Objection


def _machine() -> Iterator[Finding]:
    import jax
    import jaxlib

    from levattn.machines import detection, environment
    from levattn.machines.native import LoadFailure

    plugin = detection.cuda_plugin()
    cuda = f"{plugin} {_version(plugin)}" if plugin else "no CUDA plugin"
    yield Finding("jax", f"{jax.__version__}, jaxlib {jaxlib.__version__}, {cuda}")

    here = detection.current()
    devices = f"{jax.local_device_count()} x {here.device}"
    if unused := here.idle_gpu or here.hidden_gpu:
        yield Finding("devices", devices, "idle_gpu", [str(unused)])
    else:
        yield Finding("devices", devices)

    if here.driver is None:
        yield Finding("driver", "no NVIDIA driver finds a GPU", "absent")
    else:
        gpus = ", ".join(f"{count} x {name}" for name, count in Counter(here.driver.gpus).items())
        yield Finding("driver", f"NVIDIA {here.driver} for {gpus}")

    if here.cudnn_version is None:
        yield Finding("cudnn_library", "not loaded", "absent")
    else:
        yield Finding("cudnn_library", environment.cudnn_release(here.cudnn_version))

    if isinstance(here.build, LoadFailure):
        from levattn.backends.install import rebuild

        state = "absent" if here.build.absent else "unloadable"
        problem = Objection(here.build.error, rebuild(here))
        yield Finding("build", f"the compiled module is {state}", state, [str(problem)])
    else:
        yield Finding("build", f"levattn {_version('levattn')}, {here.build}")

    yield from map(_verdict, OUR_BACKENDS)


def _verdict(backend: str) -> Finding:
    from levattn import request
    from levattn.machines import detection
    from levattn.problem import LLAMA_LAYER
    from levattn.selection import dispatch, select

    decision = dispatch.probed(
        functools.partial(select, LLAMA_LAYER, request=request.parse(backend)), detection.current()
    )
    if decision.backend == "flash":
        return Finding(backend, f"usable, with its {_flash_kernel()}")
    if decision.backend is not None:
        return Finding(backend, "usable")
    return Finding(backend, "not usable", "unusable", [str(o) for _, o in decision.passed_over])


def _flash_kernel() -> str:
    from levattn.backends.flash import families
    from levattn.machines import detection, native

    family = families.of(detection.current())
    if family.on_gpu:
        return f"{family.name} kernel"
    build = os.environ.get("LEVATTN_CPU_KERNEL") or native.module().cpu_instruction_sets()[0]
    return f"cpu kernel ({build})"


def _levanter() -> Iterator[Finding]:
    yield _hook()

    os.environ["JAX_PLATFORMS"] = "cpu"  # the accelerator belongs to the other check
    from levanter.layers.attention import dot_product_attention

    from levattn.plugin import call, named

    summary = f"marin-levanter {_version('marin-levanter')}, haliax {_version('marin-haliax')}"
    parameters = inspect.signature(dot_product_attention).parameters
    problems = [
        str(Objection(f"its attention has no parameter {name!r}", call.UPGRADE))
        for name in named.REQUIRED
        if name not in parameters
    ]
    yield Finding("levanter", summary, "incompatible" if problems else "ok", problems)


def _hook() -> Finding:
    """This process is new, so an active hook is still waiting for Levanter."""
    if any(type(finder).__module__ == "_levattn_hook" for finder in sys.meta_path):
        return Finding("hook", "active")
    from _levattn_hook import OFF_SWITCH

    if OFF_SWITCH in os.environ:
        problem = Objection(f"{OFF_SWITCH} is {os.environ[OFF_SWITCH]!r}", f"unset {OFF_SWITCH}")
    else:
        problem = Objection(
            "Python did not read levattn.pth, as with PYTHONPATH and --target installs",
            "start training with `python -m levattn.launch levanter.main.train_lm ...`",
        )
    summary = "not active, so Levanter does not know attention_backend"
    return Finding("hook", summary, "inactive", [str(problem)])


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(version unknown)"


if __name__ == "__main__":
    checks = {
        "machine": _machine,
        "levanter": _levanter,
        "transformer_engine": lambda: [transformer_engine.check()],
    }
    for finding in checks[sys.argv[1]]():
        print(doctor.MARKER, json.dumps(dataclasses.asdict(finding)), flush=True)

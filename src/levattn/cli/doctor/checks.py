"""The checks of `doctor`, which runs each as `python -m levattn.cli.doctor.checks NAME`.

Imports are late, so that a library which fails takes down only the finding that needs it.
"""

import dataclasses
import importlib.metadata
import inspect
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator

from levattn.cli import OUR_BACKENDS, doctor
from levattn.cli.doctor import Finding, transformer_engine
from levattn.objection import Objection, quote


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
    from levattn.machines import detection, native
    from levattn.problem import LLAMA_LAYER
    from levattn.selection import choice, probe

    question = choice.Question(LLAMA_LAYER, request.parse(backend))
    decision = probe.select_sound(question, detection.current())
    problems = [str(objection) for _, objection in decision.passed_over]
    if decision.implementation is None:
        return Finding(backend, "not usable", "unusable", problems)
    name = decision.implementation.name
    kernel = "" if name == backend else f", with its {name} kernel"
    if name == "cpu":
        build = os.environ.get("LEVATTN_CPU_KERNEL") or native.module().cpu_instruction_sets()[0]
        kernel += f" ({build})"
    return Finding(backend, f"usable{kernel}", problems=problems)


def _levanter() -> Iterator[Finding]:
    yield _hook()

    os.environ["JAX_PLATFORMS"] = "cpu"  # the accelerator belongs to the other check
    from levanter.layers.attention import dot_product_attention

    from levattn.plugin import haliax_call, unknowns

    summary = f"marin-levanter {_version('marin-levanter')}, haliax {_version('marin-haliax')}"
    parameters = inspect.signature(dot_product_attention).parameters
    problems = [
        str(Objection(f"its attention has no parameter {name!r}", unknowns.UPGRADE))
        for name in haliax_call.REQUIRED
        if name not in parameters
    ]
    yield Finding("levanter", summary, "incompatible" if problems else "ok", problems)
    yield _patches()


def _patches() -> Finding:
    from levattn.plugin import patching, table

    rows = []
    for patch in table.PATCHES:
        try:
            importlib.import_module(patch.module)
            outcome = patching.mismatch(patch) or patching.outcomes[patch]
        except ImportError as error:  # the server and the harness need Levanter's extras
            outcome = f"not checked: {quote(error)}"
        rows.append(f"{patch.target}: {outcome}\n  {patch.reason}")
    return Finding("patches", "\n".join(rows))


def _hook() -> Finding:
    import _levattn_hook

    if _levattn_hook.is_active:
        return Finding("hook", "active")
    if (switch := _levattn_hook.OFF_SWITCH) in os.environ:
        problem = Objection(f"{switch} is {os.environ[switch]!r}", f"unset {switch}")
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

"""Compiles for H100s that are not here. Nothing can run, but the schedule and memory are real.

`compile_in_a_child(function)` is for tests. It needs JAX's CUDA plugin, which `make test` puts in a
folder of its own, and a CUDA toolkit.
"""

import math
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

PLUGIN = Path(sys.prefix) / "cuda-plugin"


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    rest: str

    @property
    def size(self):
        """Of its first array."""
        return math.prod(map(int, re.findall(r"\d+", re.search(r"\[.*?\]", self.shape)[0])))


class Program:
    """Scheduled HLO."""

    def __init__(self, compiled):
        sizes, text = compiled.memory_analysis(), compiled.as_text()
        self.scratch_bytes = sizes.temp_size_in_bytes
        self.bytes = self.scratch_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
        self.entry = re.search(r"^ENTRY %(\S+)", text, re.M)[1]
        self.computations = {}
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)+)", text, re.M):
            lines = re.findall(r"%(\S+) = (.*?) ([a-z-]+)\(([^()]*)\)(.*)", body)
            self.computations[name] = {
                name: Instruction(shape, opcode, re.findall(r"%([\w.-]+)", operands), rest)
                for name, shape, opcode, operands, rest in lines
            }
        self.named = {n: x for each in self.computations.values() for n, x in each.items()}

    def calls(self, target):
        return [x for x in self.named.values() if f'custom_call_target="{target}"' in x.rest]

    def body_of_only_loop(self):
        (loop,) = (x for x in self.named.values() if x.opcode == "while")
        return self.computations[re.search(r"body=%([\w.-]+)", loop.rest)[1]]

    def schedule(self, computation=None):
        """K is a pass of ours, S a blocking collective, and brackets are an asynchronous one."""

        def sign(x):
            if x.opcode == "while":
                turns = int(re.search(r'"known_trip_count":\{"n":"(\d+)', x.rest)[1])
                return turns * self.schedule(re.search(r"body=%([\w.-]+)", x.rest)[1])
            if x.opcode.startswith(("all-", "collective-", "reduce-scatter", "async-")):
                return {"start": "[", "done": "]"}.get(x.opcode.split("-")[-1], "S")
            return "K" * bool(re.search(r'target="levattn_\w+_(for|back)ward"', x.rest))

        return "".join(map(sign, self.computations[computation or self.entry].values()))

    def work_of(self, instruction):
        """The opcodes that make its value. Those that only give another view are passed through."""
        while instruction.opcode in ("bitcast", "get-tuple-element"):
            instruction = self.named[instruction.operands[0]]
        if instruction.opcode != "fusion":
            return {instruction.opcode}
        inside = self.computations[re.search(r"calls=%([\w.-]+)", instruction.rest)[1]]
        return {x.opcode for x in inside.values()} - {"parameter", "bitcast", "tuple"}


def devices(count):
    from jax.experimental import topologies

    config = Path(__file__).with_name("h100.txtpb").read_text()
    options = {"target_config": config, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("h100", "cuda", **options).devices


def compile_in_a_child(*functions):
    """What each gives, in a process in which levattn takes the machine for an H100."""
    from levattn.machines import native

    nvcc = shutil.which("nvcc")
    if not (nvcc and PLUGIN.exists() and "90a" in getattr(native.load(), "architectures", ())):
        pytest.skip("needs nvcc, a build for sm_90a, and the plugin that `make test` installs")
    toolkit = Path(nvcc).resolve().parents[1]
    variables = {
        "PYTHONPATH": os.pathsep.join([str(PLUGIN), *sys.path]),
        "JAX_PLATFORMS": "cpu",
        # At a test's sizes XLA would join the three projections, and copy v out of their result.
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit} --xla_gpu_autotune_level=0 "
        "--xla_gpu_enable_triton_gemm=false --xla_gpu_dot_merger_threshold_mb=0",
    }
    done = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as child; child._serve()"],
        input=pickle.dumps(functions),
        env=os.environ | variables,
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def _serve():
    from levattn.machines import described, detection

    detection.current = detection.holding = lambda *_: described.MACHINES["h100"]
    pickle.dump([function() for function in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)

"""`levattn doctor`. Each check runs in a process of its own, as a broken library may abort."""

import argparse
import dataclasses
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tabulate import tabulate

from levattn.cli import OUR_BACKENDS

MARKER = "levattn-finding:"
"""Starts a finding's line in a check's output, where libraries print as well."""

_TIMEOUT_VARIABLE = "LEVATTN_DOCTOR_TIMEOUT"


@dataclasses.dataclass(frozen=True)
class Finding:
    topic: str
    summary: str
    state: str = "ok"
    """A word for scripts. Anything but "ok" comes with problems, unless nothing needs mending."""
    problems: list[str] = dataclasses.field(default_factory=list)
    """Each a reason with its fix."""


@dataclasses.dataclass(frozen=True)
class _Check:
    topics: tuple[str, ...]
    """In the order in which it reports them."""
    fix: str
    """For when it dies."""
    seconds: int = 14


# One process takes all that needs the accelerator, which may admit only one.
_CHECKS = {
    "machine": _Check(
        ("jax", "devices", "driver", "cudnn_library", "build", *OUR_BACKENDS),
        "reinstall the package that the error names",
        seconds=90,  # on a card that the build has only PTX for, the driver compiles the kernels
    ),
    "levanter": _Check(
        ("hook", "levanter", "patches"), "pip install --upgrade --pre marin-levanter marin-haliax"
    ),
    "transformer_engine": _Check(
        ("transformer_engine",), "reinstall it, or uninstall it: levattn does not need it"
    ),
}


def run(options: argparse.Namespace) -> int:
    with ThreadPoolExecutor(len(_CHECKS)) as pool:
        findings = {f.topic: f for found in pool.map(_run_check, _CHECKS) for f in found}
    missing = [name for name in options.require if findings[name].state != "ok"]
    if options.json:
        report = {topic: dataclasses.asdict(finding) for topic, finding in findings.items()}
        print(json.dumps(report, indent=2))
    else:
        rows = [
            (f.topic.replace("_", " "), "\n".join([f.summary, *(f"- {p}" for p in f.problems)]))
            for f in findings.values()
        ]
        print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    if missing:
        print(f"levattn doctor: required, but not usable: {', '.join(missing)}", file=sys.stderr)
    return 1 if missing else 0


def _run_check(name: str) -> list[Finding]:
    check = _CHECKS[name]
    output, state, problem = _start(name, check.fix)
    lines = [line.partition(MARKER)[2] for line in output.splitlines() if MARKER in line]
    findings = [Finding(**json.loads(line)) for line in lines]
    if unreported := check.topics[len(findings) :]:
        culprit, *rest = unreported
        findings.append(Finding(culprit, "the check did not finish", state, [problem]))
        findings += [Finding(t, f"not checked: see {culprit}", "unchecked") for t in rest]
    return findings


def _start(name: str, fix: str) -> tuple[str, str, str]:
    """The check's output, and the state and problem of a topic that it left unreported."""
    given = os.environ.get(_TIMEOUT_VARIABLE, "")
    timeout = int(given) if given.isdecimal() else _CHECKS[name].seconds
    try:
        process = subprocess.run(
            [sys.executable, "-m", "levattn.cli.doctor.checks", name],
            # A training run may be using the GPU.
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as expired:
        problem = f"no answer in {timeout} s. Fix: on a slow machine, set {_TIMEOUT_VARIABLE}=300"
        return (expired.stdout or b"").decode(errors="replace"), "timeout", problem
    status = process.returncode
    ending = signal.Signals(-status).name if status < 0 else f"status {status}"
    last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    problem = f"its process ended with {ending} ({last_words or 'no message'}). Fix: {fix}"
    return process.stdout.decode(errors="replace"), "crashed", problem

"""`levattn check`: every usable implementation against the oracle, on this machine."""

import argparse
import functools
import importlib.metadata
import json
import os
import platform
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from tabulate import tabulate

from levattn import operations
from levattn.cli import model_calls
from levattn.machines import detection
from levattn.machines.environment import Environment, cudnn_release
from levattn.problem import AnyProblem
from levattn.selection import probe
from levattn.selection.choice import Candidate, Question, candidates
from levattn.trials import running, values

_MOST_THREADS = 8


def run(options: argparse.Namespace) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a run may be using the GPU
    own = _questions_of(options) if options.config else []
    features = [Question(p) for each in operations.ALL for p in each.trials.EVERY_FEATURE]
    machine = detection.current()
    print(f"levattn check: testing {len(features + own)} calls", file=sys.stderr, flush=True)
    check = functools.partial(_check, machine)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        calls = list(threads.map(check, features))
    calls += map(check, own)  # one at a time, as they are large
    report = {"machine": _describe(machine), "calls": calls}
    print(json.dumps(report, indent=2) if options.json else _text(**report))
    return 1 if _counts(calls)["FAILED"] else 0


def _questions_of(options: argparse.Namespace) -> list[Question]:
    # Traced as for a described machine, so that nothing is probed or timed on the way.
    decisions = model_calls.trace(options, detection.current(), jax.device_count()).decisions
    return list(dict.fromkeys(Question(d.problem, loans=d.loans) for d in decisions))


def _check(machine: Environment, question: Question) -> dict[str, Any]:
    trials = operations.of(question.problem).trials

    @functools.cache  # the implementations share a trial, and so the oracle's results
    def trial_of(problem: AnyProblem) -> Any:
        bounded = trials.bounded(problem)
        median = values.median_document(getattr(bounded, "kv_len", 0))
        return trials.Trial(bounded, max(probe.DOCUMENT_LENGTH, median))

    def outcome(candidate: Candidate) -> dict[str, Any]:
        each = candidate.implementation
        if candidate.objections:
            return {"outcome": "declines", "reasons": list(map(str, candidate.objections))}
        fault = running.fault(trial_of((each.loan or question).problem), each, machine)
        return (
            {"outcome": "FAILED", "reasons": [fault]} if fault else {"outcome": "ok", "reasons": []}
        )

    offered = sorted(candidates(question, machine), key=lambda candidate: candidate.tier)
    runnable = [c for c in offered if c.implementation.forward or c.implementation.loan]
    results = {c.implementation.name: outcome(c) for c in runnable}
    return {"call": str(question.problem), "implementations": results}


def _describe(machine: Environment) -> dict[str, str]:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return {
        "device": machine.device + ("" if machine.is_tested else ", which we have not tested"),
        "driver": str(machine.driver or "none"),
        "levattn": f"{importlib.metadata.version('levattn')}, {machine.build}",
        "jax": f"{jax.__version__}, jaxlib {machine.jaxlib}, {system}",
        "cudnn": cudnn_release(machine.cudnn_version) if machine.cudnn_version else "not loaded",
    }


def _counts(calls: list[dict[str, Any]]) -> Counter[str]:
    return Counter(x["outcome"] for call in calls for x in call["implementations"].values())


def _text(machine: Any, calls: Any) -> str:
    results = [(call["call"], *each) for call in calls for each in call["implementations"].items()]
    names = list(dict.fromkeys(name for _, name, _ in results))
    rows = [
        [*(call["implementations"].get(name, {}).get("outcome") for name in names), call["call"]]
        for call in calls
    ]
    declines = dict.fromkeys(
        f"{name} declines: {reason}"
        for _, name, x in results
        if x["outcome"] == "declines"
        for reason in x["reasons"]
    )
    failures = [
        f"{name} FAILED on {call}: {x['reasons'][0]}"
        for call, name, x in results
        if x["outcome"] == "FAILED"
    ]
    counts = _counts(calls)
    parts = [
        tabulate(machine.items(), tablefmt="plain"),
        tabulate(rows, [*names, "call"], "plain", missingval="-"),
        "\n".join([*declines, *failures]),
        f"{counts['ok']} passed, {counts['FAILED']} failed, {counts['declines']} declined.",
    ]
    return "\n\n".join(filter(None, parts))

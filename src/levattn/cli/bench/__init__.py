"""`levattn bench`: every usable backend and stock Levanter, timed on this machine."""

import argparse
import dataclasses
import json
import sys
from typing import Any

from tabulate import tabulate

from levattn import operations, request
from levattn.backends.runner import Runner
from levattn.cli import OUR_BACKENDS, UsageError, model_calls
from levattn.cli.bench import timing
from levattn.machines import detection
from levattn.objection import quote
from levattn.problem import LLAMA_LAYER, AnyProblem, PagedProblem, Problem
from levattn.selection import probe
from levattn.selection.choice import Question

_SMALL_LAYER = dataclasses.replace(
    LLAMA_LAYER, batch=1, q_len=2048, kv_len=2048, heads=8, kv_heads=2, dtype="float32"
)


def run(options: argparse.Namespace) -> int:
    problems, device = _problems(options), detection.current().device
    names = list(dict.fromkeys(options.only or (*OUR_BACKENDS, "levanter")))
    calls: list[dict[str, Any]] = []
    for problem in problems:
        trial = operations.of(problem).trials.Trial(problem, options.document_length)
        results = {name: _attempt(name, problem, trial) for name in names}
        calls.append({"call": str(problem), "backends": results})
        if not options.json:
            print(f"\n{problem} on {device}\n{_table(problem, results)}", flush=True)
    if options.json:
        report = {"device": device, "document_length": options.document_length, "calls": calls}
        print(json.dumps(report, indent=2))
    ours = [x for call in calls for name, x in call["backends"].items() if name != "levanter"]
    is_wrong = any(x.get("within_tolerance") is False for x in ours)
    return 1 if is_wrong or any("failed_probes" in x for x in ours) else 0


def _problems(options: argparse.Namespace) -> list[AnyProblem]:
    if options.config is None:
        return [_SMALL_LAYER if detection.current().platform == "cpu" else LLAMA_LAYER]
    _progress(f"tracing {options.config}")
    traced = model_calls.trace(options)
    _progress(str(traced))
    problems = list(dict.fromkeys(decision.problem for decision in traced.decisions))
    if not problems:
        raise UsageError("the model makes no attention call that is routed")
    for problem in problems:
        if isinstance(problem, Problem) and (
            problem.has_mask or problem.has_bias or problem.ranged
        ):
            raise UsageError(f"cannot make up the model's own mask, ranges or bias for {problem}")
    return problems


def _attempt(name: str, problem: AnyProblem, trial: Any) -> dict[str, Any]:
    """A measurement, or the reasons why there is none."""
    runner, machine, found = None, detection.current(), {}
    if name != "levanter":
        decision = probe.select_sound(Question(problem, request.parse(name)), machine)
        if failed := decision.environment.failed_probes:
            found["failed_probes"] = [f"{kernel}: {error}" for _, kernel, error in failed]
        if decision.implementation is None:
            return found | {"declined": [str(objection) for _, objection in decision.passed_over]}
        runner = Runner(decision.implementation, machine)
    _progress(f"timing {name} on {problem}")
    try:
        return found | timing.measure(trial, runner)
    except Exception as error:  # out of memory, or one of the calls that stock cannot make
        return found | {"failed": [quote(error)]}


def _table(problem: AnyProblem, results: dict[str, dict[str, Any]]) -> str:
    stock = results.get("levanter", {}).get("milliseconds")
    rows, remarks = [], []
    for name, result in results.items():
        for what in ("failed_probes", "declined", "failed"):
            remarks += [f"{name} {what.replace('_', ' ')}: {why}" for why in result.get(what, ())]
        if "milliseconds" not in result:
            continue
        speed = f"{stock / result['milliseconds']:.2f}x" if stock else None
        verdict = "above the tolerance" if result["within_tolerance"] is False else ""
        scratch = result["scratch_bytes"] / 2**20
        rows.append((name, result["milliseconds"], speed, scratch, result["error"], verdict))
    time = "ms" if isinstance(problem, PagedProblem) else "fwd+bwd ms"
    headers = ("backend", time, "vs stock", "scratch MiB", "error", "")
    formats = ("", ".2f", "", ".1f", ".1e")
    return "\n".join([tabulate(rows, headers, "plain", formats, missingval="-"), *remarks])


def _progress(message: str) -> None:
    print(f"levattn bench: {message}", file=sys.stderr, flush=True)

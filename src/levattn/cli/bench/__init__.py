"""`levattn bench`: every usable backend and stock Levanter, timed on this machine."""

import argparse
import dataclasses
import functools
import json
import sys
from typing import Any

from levattn import request
from levattn.cli import OUR_BACKENDS, UsageError, model_calls
from levattn.cli.bench import trial
from levattn.machines import environment
from levattn.objection import quote
from levattn.problem import LLAMA_LAYER, Problem
from levattn.selection import dispatch, select

_SMALL_LAYER = dataclasses.replace(
    LLAMA_LAYER, batch=1, q_len=2048, kv_len=2048, heads=8, kv_heads=2, dtype="float32"
)


def run(options: argparse.Namespace) -> int:
    problems, device = _problems(options), environment.current().device
    names = list(dict.fromkeys(options.only or (*OUR_BACKENDS, "levanter")))
    calls = []
    for problem in problems:
        inputs = trial.Inputs.draw(problem, options.document_length)
        results = {name: _measure(name, inputs) for name in names}
        calls.append({"call": str(problem), "backends": results})
        if not options.json:
            print(f"\n{problem} on {device}\n{_table(results)}", flush=True)
    if options.json:
        report = {"device": device, "document_length": options.document_length, "calls": calls}
        print(json.dumps(report, indent=2))
    return 0


def _problems(options: argparse.Namespace) -> list[Problem]:
    if options.config is None:
        return [_SMALL_LAYER if environment.current().platform == "cpu" else LLAMA_LAYER]
    _progress(f"tracing {options.config}")
    traced = model_calls.trace(options)
    _progress(str(traced))
    problems = list(dict.fromkeys(decision.problem for decision in traced.decisions))
    if not problems:
        raise UsageError("the model makes no attention call that is routed")
    for problem in problems:
        if problem.has_mask or problem.has_bias:
            raise UsageError(f"cannot make up the model's own mask or bias for {problem}")
    return problems


def _measure(name: str, inputs: trial.Inputs) -> dict[str, Any]:
    """A `trial.Measurement` as a dict, or the reasons why there is none."""
    if name != "levanter":
        wanted = request.parse(name)
        decision = dispatch.probed(functools.partial(select, inputs.problem, request=wanted))
        if decision.backend is None:
            return {"declined": [str(objection) for _, objection in decision.passed_over]}
    _progress(f"timing {name} on {inputs.problem}")
    try:
        return dataclasses.asdict(trial.measure(name, inputs))
    except Exception as error:  # out of memory, or one of the calls that stock cannot make
        return {"failed": [quote(error)]}


def _table(results: dict[str, dict[str, Any]]) -> str:
    stock = results.get("levanter", {}).get("milliseconds")
    lines = [f"{'backend':<11}{'fwd+bwd ms':>11}{'vs stock':>10}{'scratch MiB':>13}{'error':>10}"]
    for name, result in results.items():
        if "milliseconds" not in result:
            lines += [f"{name:<11}{what}: {why}" for what in result for why in result[what]]
            continue
        speed = f"{stock / result['milliseconds']:.2f}x" if stock else "-"
        error = "-" if result["error"] is None else f"{result['error']:.1e}"
        verdict = "  above the tolerance" if result["within_tolerance"] is False else ""
        lines.append(
            f"{name:<11}{result['milliseconds']:>11.2f}{speed:>10}"
            f"{result['scratch_bytes'] / 2**20:>13.1f}{error:>10}{verdict}"
        )
    return "\n".join(lines)


def _progress(message: str) -> None:
    print(f"levattn bench: {message}", file=sys.stderr, flush=True)

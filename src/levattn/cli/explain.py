"""`levattn explain`: the decisions that a config would get."""

import argparse
import dataclasses
import json
from typing import Any

from levattn.cli import UsageError, model_calls
from levattn.machines import detection
from levattn.machines.described import MACHINES
from levattn.selection.decision import Decision


def run(options: argparse.Namespace) -> int:
    if options.device is not None and options.device not in MACHINES:
        raise UsageError(f"unknown device {options.device!r}. Valid names: {', '.join(MACHINES)}")
    described = MACHINES.get(options.device)
    machine = described and dataclasses.replace(described, has_cute=detection.has_cute())
    traced = model_calls.trace(options, machine)
    if options.json:
        report = {
            "has_key": traced.has_key,
            "mesh": traced.mesh,
            "microbatch": traced.microbatch,
            "calls": [_as_json(decision) for decision in traced.decisions],
            "advice": traced.advice,
        }
        print(json.dumps(report, indent=2))
    else:
        print(traced)
        if options.device:
            print(f"This assumes a sound install for --device {options.device}.")
        if not traced.has_key:
            print("attention_backend is not set, so the run is stock Levanter. With auto:")
        if not traced.decisions:
            print("The model makes no attention call that is routed.")
        for decision in traced.decisions:
            print(f"\n{decision}")
            if kernel := _flash_kernel(decision):
                print(f"  flash runs its {kernel} kernel")
        if traced.advice:
            print(f"\nlevattn: {traced.advice}")
    return 1 if any(decision.backend is None for decision in traced.decisions) else 0


def _flash_kernel(decision: Decision) -> str | None:
    chosen = decision.implementation
    return chosen.name if chosen and chosen.backend == "flash" else None


def _as_json(decision: Decision) -> dict[str, Any]:
    return {
        "call": str(decision.problem),
        "device": decision.environment.device,
        "backend": decision.backend,
        "kernel": _flash_kernel(decision),
        "notes": decision.notes,
        "passed_over": [
            {"backend": backend, "reason": objection.reason, "fix": objection.fix}
            for backend, objection in decision.passed_over
        ],
    }

"""The tables in docs/backends.md, from the selector. Run this file to bring them up to date."""

import dataclasses
import re
from pathlib import Path

from levattn import request
from levattn.machines.described import MACHINES
from levattn.plugin import stock_kernels
from levattn.problem import LLAMA_LAYER
from levattn.selection.choice import Question, select

PAGE = Path(__file__).parents[2] / "docs/backends.md"
BACKENDS = ("flash", "cudnn", "reference")

FEATURES = {
    "Causal": {"packed": False},
    "No mask": {"packed": False, "causal": False},
    "Segment ids": {},
    "Segment ids, 32,768 tokens a row": {"q_len": 32768, "kv_len": 32768},
    "Window": {"window": 1024},
    "Bidirectional window": {"causal": False, "bidirectional_window": 64},
    "Causal offset": {"shifted": True},
    "Key ranges": {"ranged": True},
    "Unequal lengths": {"q_len": 448, "kv_len": 1500},
    "Explicit mask": {"has_mask": True},
    "Bias": {"has_bias": True},
    "ALiBi": {"has_alibi": True},
    "Log-sum-exp": {"return_lse": True},
    "Soft cap": {"soft_cap": 50.0},
    "Sinks": {"has_sinks": True},
    "Dropout": {"dropout_rate": 0.1},
    "Deterministic": {"deterministic": True},
    "Precise gradients": {"precise_gradients": True},
    "Head size 20": {"head_size": 20, "value_size": 20},
    "Head size 256": {"head_size": 256, "value_size": 256},
    "Head size 192, value size 128": {"head_size": 192},
    "Head size 512": {"head_size": 512, "value_size": 512},
    "float16": {"dtype": "float16"},
    "float32": {"dtype": "float32"},
    "float32, with the highest precision": {"dtype": "float32", "precision": "highest"},
}


def decision(backend, problem, machine):
    return select(Question(problem, request.parse(backend), stock_kernels.named("loop")), machine)


def choice(backend, problem, machine):
    return decision(backend, problem, machine).backend


def verdicts(problem, machine):
    cells = {f"`{name}`": "yes" if choice(name, problem, machine) else "no" for name in BACKENDS}
    return cells | {"`auto` takes": f"`{choice('auto', problem, machine)}`"}


def feature_row(label, changes):
    problem = dataclasses.replace(LLAMA_LAYER, **changes)
    on_cpu = f"`{choice('auto', problem, MACHINES['cpu'])}`"
    return {"Call": label, **verdicts(problem, MACHINES["h100"]), "On a CPU": on_cpu}


def machine_row(machine):
    row = {"Device": machine.device, **verdicts(LLAMA_LAYER, machine)}
    if row["`flash`"] == "yes":
        row["`flash`"] = f"yes ({decision('flash', LLAMA_LAYER, machine).implementation.name})"
    unpacked = dataclasses.replace(LLAMA_LAYER, packed=False)
    return row | {"Without segment ids": f"`{choice('auto', unpacked, machine)}`"}


def table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def updated(page):
    tables = {
        "features": table([feature_row(*feature) for feature in FEATURES.items()]),
        "hardware": table([machine_row(machine) for machine in MACHINES.values()]),
    }
    for name, text in tables.items():
        pattern = rf"(<!-- {name} -->\n).*?(<!-- end -->)"
        page, count = re.subn(pattern, rf"\1\n{text}\n\2", page, flags=re.DOTALL)
        assert count == 1, f"the page has no place for the {name} table"
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))

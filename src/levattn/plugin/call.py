"""A Levanter call in our terms, and the checks that nothing was lost on the way."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import PartitionSpec

from levattn import sharding
from levattn.backends.runner import Runner
from levattn.machines import detection
from levattn.machines.environment import Environment
from levattn.objection import NO_REMARKS, Objection, Remarks
from levattn.problem import AnyProblem, Problem
from levattn.problem.operands import Operands
from levattn.selection.choice import Stock

UPGRADE = "upgrade levattn, or set attention_backend to levanter"


@dataclass(frozen=True, kw_only=True)
class Call:
    local: AnyProblem
    """One device's share."""
    machine: Environment
    stock: Stock
    objections: Sequence[Objection]
    """What the call asks for that the problem does not hold."""
    run: Callable[[Runner], Any]
    """Gives what the caller expects."""
    remarks: Remarks = NO_REMARKS


def training_call(
    problem: Problem,
    operands: Operands,
    *,
    stock: Stock,
    objections: Sequence[Objection],
    spec: PartitionSpec | None = None,
    finish: Callable[[jax.Array], Any] = lambda out: out,
) -> Call:
    """`spec` is how q is sharded, where its type does not tell."""
    cut = sharding.cut_for(problem, operands, spec)
    return Call(
        local=cut.local,
        machine=detection.holding(operands.q),
        stock=stock,
        objections=objections,
        run=lambda runner: finish(sharding.run(runner, cut, operands).out),
        remarks=cut.remarks,
    )


def unknown_arguments(bound: inspect.BoundArguments, known: Collection[str]) -> Iterator[Objection]:
    """Those of a later Levanter release. One that is left at its default asks for nothing."""
    for name, value in bound.arguments.items():
        parameter = bound.signature.parameters[name]
        if name in known:
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            names = list(value)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            names = [name] if value else []
        else:
            names = [] if _is_default(value, parameter.default) else [name]
        for each in names:
            yield Objection(f"does not know Levanter's attention argument {each!r}", UPGRADE)


def unknown_mask_parts(
    mask: Any, stock: type, known: Collection[str], method: str
) -> Iterator[Objection]:
    """New fields of a mask, or a subclass's own idea of the `method` that makes it dense."""
    name = type(mask).__name__
    for field in dataclasses.fields(mask):
        if field.name not in known and not _is_default(getattr(mask, field.name), field.default):
            yield Objection(f"does not know the mask field {name}.{field.name}", UPGRADE)
    if getattr(type(mask), method, None) is not getattr(stock, method, None):
        yield Objection(
            f"cannot read the mask class {name}, which overrides {method}",
            "pass the materialized mask, or set attention_backend to levanter",
        )


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)

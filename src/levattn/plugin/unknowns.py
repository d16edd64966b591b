"""Objects to whatever a call of a later Levanter release asks for that we do not know."""

import dataclasses
import inspect
from collections.abc import Collection, Iterator
from typing import Any

from levattn.objection import Objection

UPGRADE = "upgrade levattn, or set attention_backend to levanter"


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

"""The arrays of an attention call, in the one form that every backend takes."""

import typing
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import jax

UNBOUNDED = 1 << 30
"""Further than any key. Adding a position to it stays within int32."""


@dataclass(frozen=True)
class Declaration:
    """All that sharding and differentiation know of an operand."""

    axes: tuple[str, ...]
    """Its leading axes. A mesh may split batch, query, key, head and kv_head, but not every_key."""
    has_gradient: bool


def _declare(axes: str, *, has_gradient: bool = False) -> Declaration:
    return Declaration(tuple(axes.split()), has_gradient)


class Operands(NamedTuple):
    """A slice along batch, queries or heads is a whole call of its own, after `positions`."""

    q: Annotated[jax.Array, _declare("batch query head", has_gradient=True)]
    """[batch, q_len, heads, head_size]"""
    k: Annotated[jax.Array, _declare("batch key kv_head", has_gradient=True)]
    """[batch, kv_len, kv_heads, head_size], in q's dtype"""
    v: Annotated[jax.Array, _declare("batch key kv_head", has_gradient=True)]
    """[batch, kv_len, kv_heads, value_size], in q's dtype"""
    span_begins: Annotated[jax.Array, _declare("batch query")]
    """int32 [batch, q_len], from 0 to kv_len. A query may see the keys begin <= j < end. The spans
    hold the causal mask, its offset, both kinds of window and the key ranges."""
    span_ends: Annotated[jax.Array, _declare("batch query")]
    q_ids: Annotated[jax.Array | None, _declare("batch query")] = None
    """int32 [batch, q_len]"""
    kv_ids: Annotated[jax.Array | None, _declare("batch key")] = None
    """int32 [batch, kv_len]"""
    mask: Annotated[jax.Array | None, _declare("batch head query every_key")] = None
    """bool [batch, heads, q_len, kv_len], where any size may be 1"""
    bias: Annotated[jax.Array | None, _declare("batch head query every_key", has_gradient=True)] = (
        None
    )
    """float [batch, heads, q_len, kv_len], where any size may be 1"""
    slopes: Annotated[jax.Array | None, _declare("head", has_gradient=True)] = None
    """float32 [heads]. ALiBi adds -slope * |i + diagonal - j|."""
    diagonals: Annotated[jax.Array | None, _declare("batch")] = None
    """int32 [batch], beside the slopes"""
    sinks: Annotated[jax.Array | None, _declare("head", has_gradient=True)] = None
    """float32 [heads]"""
    dropout_seeds: Annotated[jax.Array | None, _declare("batch head")] = None
    """uint32 [batch, heads, 2]; see `levattn.problem.dropout`"""

    def present(self) -> dict[str, jax.Array]:
        return {name: x for name, x in self._asdict().items() if x is not None}


DECLARATIONS: dict[str, Declaration] = {
    name: hint.__metadata__[0]
    for name, hint in typing.get_type_hints(Operands, include_extras=True).items()
}
DIFFERENTIABLE = tuple(name for name, declared in DECLARATIONS.items() if declared.has_gradient)

Gradients = dict[str, jax.Array]
"""Tangents or cotangents of some of the differentiable operands, by name."""

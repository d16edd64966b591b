"""Gives a clear error for the derivatives that a fused kernel lacks: all but one reverse pass.

JAX's own errors for these name no way out. No `custom_jvp` or `custom_vjp` can replace them, as a
rule cannot tell `jvp` from the first half of `grad`. So an identity primitive marks the values
around the kernel, and raises if a tangent is ever computed or a derivative is differentiated.
"""

import enum
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from levattn.problem.operands import Operands


class _Role(enum.Enum):
    PRIMAL = enum.auto()
    TANGENT = enum.auto()
    """Reverse mode transposes it away before anything runs."""
    DIFFERENTIATED = enum.auto()


def guard(backend: str, attend: Callable[[Operands], jax.Array], operands: Operands) -> jax.Array:
    """`attend(operands)`, with the same compiled code."""

    def mark(x: Any) -> Any:
        return None if x is None else _mark_p.bind(x, backend=backend, role=_Role.PRIMAL)

    names = ("q", "k", "v", "bias", "sinks")
    return mark(attend(operands._replace(**{n: mark(getattr(operands, n)) for n in names})))


def _refuse(backend: str, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"levattn: the {backend} backend has no {what}. "
        'Fix: use attention_backend: reference, or pass backend="reference" to levattn.attention'
    )


def _evaluate(x: Any, *, backend: str, role: _Role) -> Any:
    if role is _Role.TANGENT:
        raise _refuse(backend, "forward-mode derivative (jax.jvp, jax.jacfwd)")
    return x


def _jvp(primals: Any, tangents: Any, *, backend: str, role: _Role) -> tuple[Any, Any]:
    if role is not _Role.PRIMAL:
        raise _refuse(backend, "second derivative")
    return (
        _mark_p.bind(*primals, backend=backend, role=_Role.DIFFERENTIATED),
        _mark_p.bind(*tangents, backend=backend, role=_Role.TANGENT),
    )


def _transpose(cotangent: Any, _: Any, *, backend: str, role: _Role) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [cotangent]
    return [_mark_p.bind(cotangent, backend=backend, role=_Role.DIFFERENTIATED)]


_mark_p = Primitive("levattn_first_order")
_mark_p.def_impl(_evaluate)
_mark_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_mark_p, lambda _, x, **params: [_evaluate(x, **params)])
ad.primitive_jvps[_mark_p] = _jvp
ad.primitive_transposes[_mark_p] = _transpose
batching.defvectorized(_mark_p)

"""Attention on a single key, as on one conditioning token: a query that sees it gets its value.

That is a copy, which no fused kernel can beat.
"""

from collections.abc import Set
from typing import Any

import jax
import jax.numpy as jnp

from levattn.backends.contract import Implementation, Saved, Tier
from levattn.machines.environment import Environment
from levattn.problem import Problem, masks, record
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result
from levattn.request import AttentionBackend

_HONOURS = (
    {"causal", "window", "bidirectional_window", "shifted", "ranged", "packed"}
    | {"has_mask", "mask_per_head", "deterministic", "precision", "precise_gradients"}
    | {"partial_keys", "forward_only", "beside_traffic"}
)


def _sees_it(operands: Operands) -> jax.Array:
    """bool [batch, q_len, heads or 1, 1]"""
    ids: Any = None if operands.q_ids is None else (operands.q_ids, operands.kv_ids)
    spans = operands.span_begins, operands.span_ends
    sees = masks.visible(spans, jnp.zeros(1, jnp.int32), ids)[..., None]
    return sees if operands.mask is None else sees & operands.mask.swapaxes(1, 2)


def _forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    k, v = (jnp.repeat(x, problem.group, 2) for x in (operands.k, operands.v))
    has_score = (jnp.isfinite(operands.q) & jnp.isfinite(k)).all(3, keepdims=True)
    out = jnp.where(_sees_it(operands), jnp.where(has_score, v, jnp.nan), 0)
    return Saved(Result(out), None)


def _backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    d_out = jnp.where(_sees_it(operands), cotangent.out, 0).astype(problem.wide_dtype)
    by_head = d_out.sum(1).reshape(problem.batch, 1, problem.kv_heads, problem.group, -1)
    return {"q": jnp.zeros_like(operands.q), "k": jnp.zeros_like(operands.k), "v": by_head.sum(3)}


DENSE = Implementation(
    name="one-key",
    backend=AttentionBackend.REFERENCE,
    honours=_HONOURS,
    tier=lambda *_: Tier.NATIVE,
    is_offered=lambda p, _: p.kv_len == 1 and record.features(p).keys() <= _HONOURS,
    notes=lambda *_: ["copies the value, as the only key has all the weight"],
    forward=_forward,
    backward=_backward,
)

"""Any call through JAX's cuDNN primitives: padded lengths, and the dense mask.

It binds JAX's two bare cuDNN primitives, not the function around them. That function keeps the
dense mask alive until backward, hides the log-sum-exp from remat policies, fails under vmap with a
mask, and under jit hands whole masks to sharded kernels.
"""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from levattn import jax_private
from levattn.backends.cudnn import folding
from levattn.backends.cudnn.graph import Graph
from levattn.problem import Problem, masks
from levattn.problem.operands import Operands

_NO_WEIGHT = 1e30
"""A log-sum-exp under which a row adds nothing to any gradient."""


def attend(problem: Problem, operands: Operands) -> tuple[jax.Array, jax.Array]:
    run = folding.into_batch(functools.partial(_forward, Graph.of(problem)))
    out, lse = run(*_inputs(problem, operands))
    out, lse = out[:, : problem.q_len], lse[:, :, : problem.q_len].swapaxes(1, 2)
    return _close_empty_rows(problem, operands, out, lse, -jnp.inf)


def differentiate(
    problem: Problem, operands: Operands, out: jax.Array, lse: jax.Array, d_out: jax.Array
) -> list[jax.Array]:
    graph = Graph.of(problem)
    # The barrier stops XLA from merging this mask with forward's and keeping that one alive.
    operands, d_out = jax.lax.optimization_barrier((operands, d_out))
    d_out, lse = _close_empty_rows(problem, operands, d_out, lse, _NO_WEIGHT)
    lse = _lengthen(lse, graph.q_len, _NO_WEIGHT).swapaxes(1, 2)
    run = folding.into_batch(functools.partial(_backward, graph))
    found = run(
        *_inputs(problem, operands), lse, *(_lengthen(x, graph.q_len) for x in (out, d_out))
    )
    return [x[:, : own.shape[1]] for x, own in zip(found, operands[:3], strict=True)]


def _inputs(problem: Problem, operands: Operands) -> list[jax.Array | None]:
    """q, k, v and the additive mask."""
    graph = Graph.of(problem)
    if graph.dense or (graph.causal and problem.kv_len > problem.q_len):
        seen = masks.key_ends(masks.within_documents(operands))
        operands = masks.without_unseen_keys(problem, operands, seen)
    return [
        _lengthen(operands.q, graph.q_len),
        _lengthen(operands.k, graph.kv_len),
        _lengthen(operands.v, graph.kv_len),
        _additive_mask(problem, operands) if graph.dense else None,
    ]


def _lengthen(x: jax.Array, length: int, fill: float = 0) -> jax.Array:
    padding = [(0, 0), (0, length - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]
    return jnp.pad(x, padding, constant_values=jnp.asarray(fill, x.dtype))


def _visible(problem: Problem, operands: Operands) -> jax.Array:
    """bool [batch, heads or 1, q_len, kv_len]"""
    q_ids, kv_ids = operands.q_ids, operands.kv_ids
    visible = masks.visible(
        (operands.span_begins, operands.span_ends),
        jnp.arange(problem.kv_len, dtype=jnp.int32),
        None if q_ids is None or kv_ids is None else (q_ids, kv_ids),
    )
    return visible[:, None] if operands.mask is None else visible[:, None] & operands.mask


def _additive_mask(problem: Problem, operands: Operands) -> jax.Array:
    graph = Graph.of(problem)
    padding = ((0, 0), (0, 0), (0, graph.q_len - problem.q_len), (0, graph.kv_len - problem.kv_len))
    visible = jnp.pad(_visible(problem, operands), padding)
    # The fill is finite, and an empty row's log-sum-exp would drown in it: open such rows.
    visible |= ~visible.any(-1, keepdims=True)
    fill = jax_private.cudnn_attention.get_large_negative_number(operands.q.dtype)
    return jnp.where(visible, jnp.zeros_like(fill), fill)


def _close_empty_rows(
    problem: Problem, operands: Operands, x: jax.Array, lse: jax.Array, empty_lse: float
) -> tuple[jax.Array, jax.Array]:
    """Overwrites the rows that `_additive_mask` opened, in the output or in its cotangent."""
    if not Graph.of(problem).dense:
        return x, lse
    sees_a_key = _visible(problem, operands).any(-1).swapaxes(1, 2)
    return jnp.where(sees_a_key[..., None], x, 0), jnp.where(sees_a_key, lse, empty_lse)


def _forward(
    graph: Graph, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None
) -> list[jax.Array]:
    """The output and the log-sum-exp."""
    primitive = jax_private.cudnn_attention._dot_product_attention_fwd_p
    return primitive.bind(q, k, v, *_optional(q, mask), is_training=True, **_parameters(graph))


def _backward(
    graph: Graph, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, *rest: jax.Array
) -> list[jax.Array]:
    """dq, dk and dv. `rest` is the log-sum-exp, the output and its cotangent."""
    primitive = jax_private.cudnn_attention._dot_product_attention_bwd_p
    return primitive.bind(q, k, v, *_optional(q, mask), *rest, **_parameters(graph))


def _optional(q: jax.Array, mask: jax.Array | None) -> list[jax.Array]:
    """The bias, then two each of lengths, offsets and page tables. Empty means unused."""
    unused = jnp.zeros(0, q.dtype)
    return [unused if mask is None else mask, *[unused] * 6]


def _parameters(graph: Graph) -> dict[str, Any]:
    cudnn = jax_private.cudnn_attention
    taken = inspect.signature(cudnn._dot_product_attention_bwd_cuda_lowering).parameters
    return {
        **{name: None for name in ("score_mod_name", "score_mod_jaxpr") if name in taken},  # 0.12
        "scale": graph.scale,
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (graph.dense, False),  # has a bias, wants its gradient
        "mask_type": cudnn.MaskType.CAUSAL if graph.causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": graph.window,
    }

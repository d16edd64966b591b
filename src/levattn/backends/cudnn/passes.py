"""Runs a call on cuDNN: padding, the dense mask, and the rule for vmap.

It binds JAX's two bare cuDNN primitives, not the function around them. That function keeps the
dense mask alive until backward, hides the log-sum-exp from remat policies, fails under vmap with a
mask, and under jit hands whole masks to sharded kernels.
"""

import functools
import inspect
from collections.abc import Callable, Set
from typing import Any

import jax
import jax.numpy as jnp

from levattn import jax_private
from levattn.backends.contract import Saved
from levattn.backends.cudnn.graph import Graph
from levattn.machines.environment import Environment
from levattn.problem import Problem, masks
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result


def forward(problem: Problem, machine: Environment, operands: Operands) -> Saved:
    graph = Graph.of(problem)
    out, stats = _fold_vmap(functools.partial(_forward, graph))(*_inputs(problem, operands))
    out = out[:, : problem.q_len, :, : problem.value_size]
    lse = stats[:, :, : problem.q_len].swapaxes(1, 2) if problem.return_lse else None
    return Saved(_close_empty_rows(problem, operands, Result(out, lse), -jnp.inf), stats)


def backward(
    problem: Problem,
    machine: Environment,
    operands: Operands,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
) -> Gradients:
    graph = Graph.of(problem)
    # The barrier stops XLA from merging this mask with forward's and keeping that one alive.
    operands, cotangent = jax.lax.optimization_barrier((operands, cotangent))
    out, (d_out, d_lse) = saved.result.out, _close_empty_rows(problem, operands, cotangent, 0)
    if d_lse is not None:
        # cuDNN takes no such cotangent, which belongs in delta = sum(out * d_out) - d_lse. Where v
        # is zero, columns of out and d_out reach nothing but that sum. Two hold it precisely.
        high = jax.lax.reduce_precision(
            -d_lse, jnp.finfo(out.dtype).nexp, jnp.finfo(out.dtype).nmant
        )
        parts = jnp.stack([high, -d_lse - high], axis=-1).astype(out.dtype)
        out = jnp.concatenate([out, jnp.ones_like(parts)], axis=-1)
        d_out = jnp.concatenate([d_out, parts], axis=-1)
    padded = (_pad_heads(x, graph.q_len, graph.size) for x in (out, d_out))
    run = _fold_vmap(functools.partial(_backward, graph))
    found = run(*_inputs(problem, operands), saved.stats, *padded)
    shapes = {name: getattr(operands, name).shape for name in "qkv"}
    return {n: x[:, : s[1], :, : s[3]] for (n, s), x in zip(shapes.items(), found, strict=True)}


def _inputs(problem: Problem, operands: Operands) -> list[jax.Array | None]:
    """q, k, v and the additive mask."""
    graph = Graph.of(problem)
    if graph.dense or (graph.causal and problem.kv_len > problem.q_len):
        seen = masks.key_ends(masks.within_documents(operands))
        operands = masks.without_unseen_keys(problem, operands, seen)
    return [
        _pad_heads(operands.q, graph.q_len, graph.size),
        _pad_heads(operands.k, graph.kv_len, graph.size),
        _pad_heads(operands.v, graph.kv_len, graph.size),
        _additive_mask(problem, operands) if graph.dense else None,
    ]


def _pad_heads(x: jax.Array, length: int, size: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, length - x.shape[1]), (0, 0), (0, size - x.shape[3])))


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


def _close_empty_rows(problem: Problem, operands: Operands, x: Result, lse: float) -> Result:
    """Overwrites the rows that `_additive_mask` opened, in a result or in its cotangent."""
    if not Graph.of(problem).dense:
        return x
    sees_a_key = _visible(problem, operands).any(-1).swapaxes(1, 2)
    out = jnp.where(sees_a_key[..., None], x.out, 0)
    return Result(out, None if x.lse is None else jnp.where(sees_a_key, x.lse, lse))


def _fold_vmap(function: Callable[..., list[jax.Array]]) -> Callable[..., list[jax.Array]]:
    """Makes vmap enlarge the batch, which leads every argument and result of `function`."""
    folded = jax.custom_batching.custom_vmap(function)

    @folded.def_vmap
    def rule(count: int, mapped: list[Any], *arguments: Any) -> tuple[list[jax.Array], list[bool]]:
        def fold(x: jax.Array, is_mapped: bool) -> jax.Array:
            x = x if is_mapped else jnp.broadcast_to(x, (count, *x.shape))
            return x.reshape(-1, *x.shape[2:])

        results = folded(*jax.tree.map(fold, list(arguments), mapped))
        return [x.reshape(count, -1, *x.shape[1:]) for x in results], [True] * len(results)

    return folded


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

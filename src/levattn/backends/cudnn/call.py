"""Runs a call on cuDNN: padding, the dense mask, and the rules for grad and vmap.

It binds JAX's two bare cuDNN primitives, not the function around them. That function keeps the
dense mask alive until backward, hides the log-sum-exp from remat policies, fails under vmap with a
mask, and under jit hands whole masks to sharded kernels.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from levattn.backends import checkpoint_names
from levattn.problem import Problem
from levattn.problem.operands import Operands

_LENGTH_STEP = 64
"""Backward rejects odd lengths with a mask, and a length of 1; some releases, any below 64."""
_SIZE_STEP = 8


def _round_up(n: int, step: int) -> int:
    return -(-n // step) * step


@dataclass(frozen=True)
class Plan:
    """What cuDNN is asked to do for a problem."""

    q_len: int
    kv_len: int
    size: int
    """Of heads and values alike, as only some GPUs and releases let them differ."""
    scale: float
    causal: bool
    """cuDNN's own top-left causal mask, which lets it skip tiles."""
    window: int | None
    """cuDNN's own window. It sees the future unless `causal` is set, and excludes a dense mask."""
    dense: bool

    @staticmethod
    def of(problem: Problem) -> "Plan":
        q_len = _round_up(problem.q_len, _LENGTH_STEP)
        kv_len = _round_up(problem.kv_len, _LENGTH_STEP)
        causal = (problem.causal or problem.window is not None) and not problem.shifted
        # Under a causal mask no real query reaches the padded keys, and every row sees a key.
        hides_padding = causal and problem.q_len <= problem.kv_len
        dense = (
            problem.packed
            or problem.has_mask
            or problem.shifted
            or problem.bidirectional_window is not None
            or (not hides_padding and (kv_len != problem.kv_len or problem.window is not None))
        )
        windowed = not dense and problem.window is not None and problem.window < problem.q_len
        return Plan(
            q_len=q_len,
            kv_len=kv_len,
            size=_round_up(max(problem.head_size, problem.value_size), _SIZE_STEP),
            scale=problem.scale,
            causal=causal,
            window=problem.window if windowed else None,
            dense=dense,
        )


@functools.partial(jax.jit, static_argnums=0)
def attend(problem: Problem, operands: Operands) -> jax.Array:
    plan = Plan.of(problem)
    q = _pad_heads(operands.q, plan.q_len, plan.size)
    k = _pad_heads(operands.k, plan.kv_len, plan.size)
    v = _pad_heads(operands.v, plan.kv_len, plan.size)
    if problem.scale <= 0:
        # cuDNN takes a row's maximum before scaling, and XLA reads a scale of 0 as unset.
        q = -q if problem.scale else q * 0
    out = _attend_padded(problem, operands._replace(q=q, k=k, v=v))
    out = out[:, : problem.q_len, :, : problem.value_size]
    if plan.dense:
        # This also zeroes the cotangent of the rows that `_additive_mask` opened.
        sees_a_key = _visible(problem, operands).any(-1).swapaxes(1, 2)
        out = jnp.where(sees_a_key[..., None], out, 0)
    return out


def _pad_heads(x: jax.Array, length: int, size: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, length - x.shape[1]), (0, 0), (0, size - x.shape[3])))


def _visible(problem: Problem, operands: Operands) -> jax.Array:
    """bool [batch, heads or 1, q_len, kv_len]"""
    ahead = jnp.arange(problem.kv_len) - jnp.arange(problem.q_len)[:, None]
    low, high = operands.band[:, 0, None, None], operands.band[:, 1, None, None]
    visible = (low <= ahead) & (ahead <= high)
    if operands.q_ids is not None and operands.kv_ids is not None:
        visible &= operands.q_ids[:, :, None] == operands.kv_ids[:, None, :]
    return visible[:, None] if operands.mask is None else visible[:, None] & operands.mask


def _additive_mask(problem: Problem, operands: Operands) -> jax.Array | None:
    plan = Plan.of(problem)
    if not plan.dense:
        return None
    padding = ((0, 0), (0, 0), (0, plan.q_len - problem.q_len), (0, plan.kv_len - problem.kv_len))
    visible = jnp.pad(_visible(problem, operands), padding)
    # The fill is finite, and an empty row's log-sum-exp would drown in it: open such rows.
    visible |= ~visible.any(-1, keepdims=True)
    fill = _jax_cudnn().get_large_negative_number(operands.q.dtype)
    return jnp.where(visible, jnp.zeros_like(fill), fill)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_padded(problem: Problem, operands: Operands) -> jax.Array:
    return _attend_and_save(problem, operands)[0]


def _attend_and_save(
    problem: Problem, operands: Operands
) -> tuple[jax.Array, tuple[Operands, jax.Array, jax.Array]]:
    forward = _fold_vmap(functools.partial(_forward, Plan.of(problem)))
    out, lse = forward(*operands[:3], _additive_mask(problem, operands))
    out = checkpoint_name(out, checkpoint_names.OUTPUT)
    return out, (operands, out, checkpoint_name(lse, checkpoint_names.LOG_SUM_EXP))


def _pull_back(
    problem: Problem, residuals: tuple[Operands, jax.Array, jax.Array], d_out: jax.Array
) -> tuple[Operands]:
    operands, out, lse = residuals
    backward = _fold_vmap(functools.partial(_backward, Plan.of(problem)))
    # The barrier stops XLA from merging this mask with forward's and keeping that one alive.
    operands, d_out = jax.lax.optimization_barrier((operands, d_out))
    dq, dk, dv = backward(*operands[:3], _additive_mask(problem, operands), lse, out, d_out)
    return (Operands(dq, dk, dv, band=None),)  # type: ignore[arg-type]


_attend_padded.defvjp(_attend_and_save, _pull_back)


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


def _jax_cudnn() -> ModuleType:
    """Private to JAX, so imported late: if it moves, the other backends must still load."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


def _forward(
    plan: Plan, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None
) -> list[jax.Array]:
    """The output and the log-sum-exp."""
    primitive = _jax_cudnn()._dot_product_attention_fwd_p
    return primitive.bind(q, k, v, *_optional(q, mask), is_training=True, **_parameters(plan))


def _backward(
    plan: Plan, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, *rest: jax.Array
) -> list[jax.Array]:
    """dq, dk and dv. `rest` is the log-sum-exp, the output and its cotangent."""
    primitive = _jax_cudnn()._dot_product_attention_bwd_p
    return primitive.bind(q, k, v, *_optional(q, mask), *rest, **_parameters(plan))


def _optional(q: jax.Array, mask: jax.Array | None) -> list[jax.Array]:
    """The bias, then two each of lengths, offsets and page tables. Empty means unused."""
    unused = jnp.zeros(0, q.dtype)
    return [unused if mask is None else mask, *[unused] * 6]


def _parameters(plan: Plan) -> dict[str, Any]:
    cudnn = _jax_cudnn()
    return {
        "scale": abs(plan.scale) or 1.0,  # `attend` moves any sign or zero into q
        "seed": 0,
        "dropout_rate": 0.0,
        "variadic_args": (plan.dense, False),  # has a bias, wants its gradient
        "mask_type": cudnn.MaskType.CAUSAL if plan.causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "sliding_window_length": plan.window,
    }

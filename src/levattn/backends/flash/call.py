"""Runs a call on the compiled kernels: the mask plan, the FFI calls and the rule for grad."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from levattn.backends import checkpoint_names
from levattn.machines import environment, native
from levattn.problem import Problem, dropout
from levattn.problem.operands import Operands

_SIZE_STEP = 8
"""The GPU kernels copy rows 16 bytes at a time."""

Struct = jax.ShapeDtypeStruct


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Absent:
    """Reaches a handler as an empty array. XLA crashes on an empty residual of a `shard_map`."""

    dtype: Any
    size: int = 0


class _Mask(NamedTuple):
    """What follows q, k and v in both passes."""

    q_spans: jax.Array
    kv_spans: jax.Array
    scattered: jax.Array
    q_ids: jax.Array
    kv_ids: jax.Array
    dropout_seeds: jax.Array


class _Inputs(NamedTuple):
    """The arrays that have a gradient, and the explicit mask, which goes with the bias."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    sinks: jax.Array
    """[batch, heads]"""
    dense: tuple[Any, ...]
    """The explicit mask and the float32 bias, or () if the call has neither. Only for a CPU."""


def kernel(machine: environment.Environment) -> Literal["cpu", "ampere", "hopper"]:
    """The family of kernels that serves a machine."""
    if machine.platform == "cpu":
        return "cpu"
    built = isinstance(machine.build, native.Build) and "90a" in machine.build.architectures
    usable = built and machine.compute_capability == (9, 0)
    return "hopper" if usable and machine.gpu_kernel != "ampere" else "ampere"


@functools.partial(jax.jit, static_argnums=0)
def attend(problem: Problem, operands: Operands) -> jax.Array:
    native.register()
    q, k, v = operands[:3] if _on_cpu() else map(_pad_size, operands[:3])
    if problem.scale <= 0:
        # The kernels take a row's maximum before they scale.
        q = -q if problem.scale else q * 0
    sinks = operands.sinks
    if sinks is not None:
        sinks = jnp.broadcast_to(sinks, (q.shape[0], q.shape[2]))
    inputs = _Inputs(q, k, v, _or_absent(sinks, jnp.float32), _dense(operands))
    return _attend_padded(problem, inputs, _plan(operands))[..., : problem.value_size]


def _on_cpu() -> bool:
    return environment.current().platform == "cpu"


def _dense(operands: Operands) -> tuple[jax.Array, ...]:
    mask, bias = operands.mask, operands.bias
    if mask is None and bias is None:
        return ()
    return _or_absent(mask, jnp.bool_), _or_absent(bias, jnp.float32)


def _pad_size(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, -x.shape[3] % _SIZE_STEP)))


def _or_absent(x: jax.Array | None, dtype: Any) -> Any:
    return _Absent(dtype) if x is None else x.astype(dtype)


def _vary(x: jax.Array, like: jax.Array) -> jax.Array:
    """Inside `shard_map`, JAX has to be told that a new array differs between devices."""
    axes = tuple(sorted(jax.typeof(like).manual_axis_type.varying))
    return jax.lax.pcast(x, axes, to="varying") if axes else x


def _call(name: str, results: list[Struct], workspace: int, *arrays: Any, **attributes: Any) -> Any:
    """The handlers count every leading axis as batch, which is all that vmap needs."""
    scratch = Struct((-(-workspace // 4),), jnp.int32)
    target = jax.ffi.ffi_call(f"levattn_{name}", [*results, scratch], vmap_method="broadcast_all")
    return [_vary(x, arrays[0]) for x in target(*_fill(arrays), **attributes)[:-1]]


def _fill(arrays: tuple[Any, ...]) -> list[jax.Array]:
    """The empty arrays depend on all the others, or `scan` would hoist them into residuals."""
    corners = [x[(0,) * x.ndim].astype(jnp.float32) for x in jax.tree.leaves(arrays)]
    empty = jax.lax.slice_in_dim(jnp.stack(corners), 0, 0)
    return [empty.astype(x.dtype) if isinstance(x, _Absent) else x for x in arrays]


def _plan(operands: Operands) -> _Mask:
    (batch, q_len), kv_len = operands.q.shape[:2], operands.k.shape[1]
    ids = [_or_absent(x, jnp.int32) for x in (operands.q_ids, operands.kv_ids)]
    seeds = _or_absent(operands.dropout_seeds, jnp.uint32)
    results = [Struct(s, jnp.int32) for s in ((batch, q_len, 2), (batch, kv_len, 2), (batch,))]
    needs_table = ids[0].size and not _on_cpu()
    workspace = native.module().plan_workspace_bytes(batch, q_len, kv_len) if needs_table else 0
    q_spans, kv_spans, scattered = _call("plan", results, workspace, operands.band, *ids)
    return _Mask(q_spans, kv_spans, scattered, ids[0], ids[1], seeds)


def _attributes(problem: Problem) -> dict[str, Any]:
    return {
        "scale": np.float32(abs(problem.scale) or 1.0),  # `attend` moves any sign or zero into q
        "soft_cap": np.float32(problem.soft_cap or 0.0),
        "dropout_gain": np.float32(1 / (1 - problem.dropout_rate)),
        "dropout_threshold": np.uint32(dropout.threshold(problem.dropout_rate)),
    }


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend_padded(problem: Problem, inputs: _Inputs, mask: _Mask) -> jax.Array:
    return _attend_and_save(problem, inputs, mask)[0]


def _attend_and_save(problem: Problem, inputs: _Inputs, mask: _Mask) -> tuple[jax.Array, Any]:
    q, k, v, sinks, dense = inputs
    batch, q_len, heads, _ = q.shape
    family = kernel(environment.current())
    out, lse = _call(
        "forward" if family == "cpu" else f"forward_{family}",
        [
            Struct((batch, q_len, heads, v.shape[3]), q.dtype),
            Struct((batch, heads, q_len), jnp.float32),
        ],
        native.module().hopper_forward_workspace_bytes() if family == "hopper" else 0,
        *(q, k, v, *mask, sinks, *dense),
        call=_attributes(problem),
    )
    # Where a scan saves these, XLA for GPUs would run the call twice: once into the stack of saved
    # values, and once for the layer's own use.
    out, lse = jax.lax.optimization_barrier((out, lse))
    out = checkpoint_name(out, checkpoint_names.OUTPUT)
    return out, (inputs, mask, out, checkpoint_name(lse, checkpoint_names.LOG_SUM_EXP))


def _pull_back(problem: Problem, residuals: Any, d_out: jax.Array) -> tuple[_Inputs, None]:
    (q, k, v, sinks, dense), mask, out, lse = residuals
    batch, q_len, heads, size = q.shape
    module = native.module()
    shape = (batch, q_len, k.shape[1], heads, k.shape[2], size, v.shape[3])
    if (family := kernel(environment.current())) == "cpu":
        workspace = module.cpu_backward_workspace_bytes(*shape, q.dtype == jnp.float32)
    else:
        workspace = getattr(module, f"{family}_backward_workspace_bytes")(
            *shape, problem.deterministic
        )
    arrays = (q, k, v, *mask, out, d_out, lse, *dense)
    dq, dk, dv, stats = _call(
        "backward" if family == "cpu" else f"backward_{family}",
        [
            *(Struct(x.shape, x.dtype) for x in (q, k, v)),
            Struct((batch, heads, 2, module.padded_length(q_len)), jnp.float32),
        ],
        workspace,
        *arrays,
        call=_attributes(problem),
        deterministic=problem.deterministic,
    )
    d_sinks = _sink_gradient(sinks, stats) if sinks.size else sinks
    d_bias = None
    if problem.has_bias:
        like_bias = [Struct(dense[1].shape, jnp.float32)]
        (d_bias,) = _call("bias_gradient", like_bias, 0, *arrays, call=_attributes(problem))
    return _Inputs(dq, dk, dv, d_sinks, (None, d_bias) if dense else ()), None


_attend_padded.defvjp(_attend_and_save, _pull_back)


def _sink_gradient(sinks: jax.Array, stats: jax.Array) -> jax.Array:
    """A sink is a key whose value is zero. The kernels keep the log-sum-exp in base 2."""
    lse, delta = stats[:, :, 0], stats[:, :, 1]
    return -(jnp.exp2(sinks[..., None] * math.log2(math.e) - lse) * delta).sum(-1)

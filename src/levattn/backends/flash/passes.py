"""The forward and backward pass on the compiled kernels. csrc/call.h describes their arrays."""

import dataclasses
import math
from collections.abc import Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from levattn.backends import remainder
from levattn.backends.contract import Saved
from levattn.backends.flash import bias as biases
from levattn.backends.flash import float32, plan, small, targets
from levattn.backends.flash.families import HOPPER, Family
from levattn.backends.flash.targets import Arrays, Struct
from levattn.backends.powers import times_power
from levattn.machines import native
from levattn.problem import Problem, dropout, masks
from levattn.problem.operands import Gradients, Operands
from levattn.problem.result import Result

_LOG2_E = math.log2(math.e)
_BUSY_BLOCKS = 1500
"""Several for each SM of a large GPU, a few times over."""


class Stats(NamedTuple):
    softmax: Arrays
    """`shifts`, `log_sums` and on a GPU `shifted_rows`, as csrc/call.h describes them."""
    scales: float32.Scales | None
    out_rest: jax.Array | None
    """For precise gradients. It is scaled like the kernel's output."""
    copies: Arrays
    """Scaled arrays that backward need not make again. On short rows that is much of its time."""


class Call:
    """What both passes hand to the kernels."""

    def __init__(self, family: Family, problem: Problem, operands: Operands) -> None:
        self.problem, self.family, self.operands = problem, family, operands
        self.plan = plan.make(family, problem, operands)
        """XLA drops it if no kernel reads it."""

    def seen_operands(self, step: str = "forward") -> Operands:
        """The kernels themselves keep clear of the keys past the spans, but a scale would not."""
        p, operands = self.problem, self.operands
        if step == "small_forward" and (p.forward_only or not self.family.narrows(p)):
            return operands  # it keeps clear of every key that is hidden
        if not masks.hides_densely(p, operands) and not self.family.narrows(p):
            return operands
        spans = operands.span_begins, operands.span_ends
        ends = plan.key_ends(self.plan) if p.packed else masks.key_ends(spans)
        return masks.without_unseen_keys(p, operands, ends)

    def arrays(self, step: str, scales: float32.Scales | None) -> dict[str, jax.Array | None]:
        operands = self.seen_operands(step)
        inputs = {name: getattr(operands, name) for name in "qkv"}
        if scales is not None:
            inputs = scales.narrow_inputs(self.problem, operands)
        return {
            **inputs,
            **self._visible(step),
            **self._bias(step, inputs["q"].dtype),
            "mask": operands.mask,
            "slopes": self.for_each_example(operands.slopes),
            "diagonals": operands.diagonals,
            "dropout_seeds": operands.dropout_seeds,
        }

    def _visible(self, step: str) -> Arrays:
        p = self.problem
        spans = small.spans(p, self.operands)
        sees_all = not (spans or p.packed or p.has_mask)
        needs_no_plan = sees_all and step == "forward" and self.family is HOPPER
        return spans if step.startswith("small_") or needs_no_plan else self.plan

    def _bias(self, step: str, dtype: jnp.dtype) -> Arrays:
        if (bias := self.operands.bias) is None:
            return {}
        if not (self.family.on_gpu and bias.dtype == dtype):
            bias = bias.astype(jnp.float32)
        if not self.family.on_gpu or step.startswith("small_"):
            return {"bias": bias}
        lines = biases.lines(self.family, self.problem, bias, of_keys=step == "backward")
        return {"bias": bias} | lines

    def for_each_example(self, x: jax.Array | None) -> jax.Array | None:
        return None if x is None else jnp.broadcast_to(x, (self.problem.batch, *x.shape))

    def run(self, step: str, arrays: Any, results: dict[str, Struct], **attributes: Any) -> Arrays:
        """Pads the heads to the family's sizes, and cuts the results back."""
        p, sized = self.problem, ("q", "k", "v", "out", "out_rest", "d_out", "dq", "dk", "dv")
        arrays = {n: x for n, x in arrays.items() if x is not None}
        arrays = {n: _pad(x, self.family) if n in sized else x for n, x in arrays.items()}
        padded = {n: _padded(x, self.family) if n in sized else x for n, x in results.items()}
        found = targets.call(
            self.family,
            step,
            p,
            arrays,
            padded,
            scale=np.float32(p.scale),
            soft_cap=np.float32(p.soft_cap or 0.0),
            dropout_gain=np.float32(1 / (1 - p.dropout_rate)),
            dropout_threshold=np.uint32(dropout.threshold(p.dropout_rate)),
            beside_traffic=p.beside_traffic,
            **attributes,
        )
        return {name: found[name][..., : x.shape[-1]] for name, x in results.items()}


def _pad(x: jax.Array, family: Family) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, -x.shape[3] % family.size_step)))


def _padded(x: Struct, family: Family) -> Struct:
    return Struct((*x.shape[:3], x.shape[3] + -x.shape[3] % family.size_step), x.dtype)


def forward(call: Call, scales: float32.Scales | None = None) -> Saved:
    p, family, operands = call.problem, call.family, call.operands
    if remainder.is_kept(p) and not family.on_gpu:
        return _forward_in_float32(family, p, operands)
    by_head = Struct((p.batch, p.heads, p.q_len), jnp.float32)
    out_shape = (p.batch, p.q_len, p.heads, p.value_size)
    results = {"out": Struct(out_shape, "float16" if scales else p.dtype)}
    softmax = {} if p.forward_only else {"shifts": by_head, "log_sums": by_head}
    if softmax and family.on_gpu:
        softmax["shifted_rows"] = Struct((p.batch,), jnp.int32)
    results |= softmax | ({"lse": by_head} if p.return_lse else {})
    if p.wants_precision and family.on_gpu:
        results["out_rest"] = Struct(out_shape, jnp.bfloat16)
    step = "small_forward" if small.takes_forward(family, p) else "forward"
    arrays = call.arrays(step, scales) | {"sinks": call.for_each_example(operands.sinks)}
    found = call.run(step, arrays, results)
    # Where a scan saves these, XLA for GPUs would run the call twice: once into the stack of saved
    # values, and once for the layer's own use. Beside traffic a barrier follows anyway, and two
    # would keep XLA from overlapping the two.
    found = found if p.beside_traffic else jax.lax.optimization_barrier(found)
    out = found["out"] if scales is None else scales.widen_output(found["out"])
    lse = None
    if p.return_lse:
        lse = jnp.where(jnp.isposinf(found["lse"]), -jnp.inf, found["lse"] / _LOG2_E).swapaxes(1, 2)
    is_kept = scales is not None and small.is_short(p)
    copies: Any = {"k": arrays["k"], "v": arrays["v"], "out": found["out"]} if is_kept else {}
    stats = Stats({name: found[name] for name in softmax}, scales, found.get("out_rest"), copies)
    return Saved(Result(out, lse), stats)


def _forward_in_float32(family: Family, problem: Problem, operands: Operands) -> Saved:
    """The CPU kernel computes in float32 anyway, and with such inputs it stores its output so."""
    wide = {name: getattr(operands, name).astype(jnp.float32) for name in "qkv"}
    in_float32 = dataclasses.replace(problem, dtype="float32")
    (out, lse), stats = forward(Call(family, in_float32, operands._replace(**wide)))
    out, rest = remainder.split(out, problem.dtype)
    return Saved(Result(out, lse), stats._replace(out_rest=rest))


def backward(
    call: Call,
    saved: Saved,
    cotangent: Result,
    wanted: Set[str],
    survey: float32.Survey | None = None,
) -> Gradients:
    """`survey` is of the output's cotangent, if the call is scaled into float16."""
    p, family, operands, scales = call.problem, call.family, call.operands, saved.stats.scales
    softmax, rest = saved.stats.softmax, saved.stats.out_rest
    d_out, d_lse = cotangent if call.family.on_gpu else remainder.into_cotangent(cotangent, rest)
    out, rest, narrowed = saved.result.out, rest if family.on_gpu else None, None
    if out is None:  # the kernels only add it to the remainder, which may as well take its place
        is_alike = rest is not None and rest.dtype == d_out.dtype
        out, rest = (rest, None) if is_alike else (jnp.zeros_like(d_out), rest)
    if survey is not None:
        narrowed = float32.Backward(p, scales, cotangent, survey)
        out, d_out, d_lse = narrowed.narrow_output(out), narrowed.d_out, narrowed.d_lse
        softmax = softmax | {"log_sums": softmax["log_sums"] - float32.WEIGHT_BOOST}
    given = {"out": out, "d_out": d_out, "out_rest": rest} | softmax | saved.stats.copies
    given["d_lse"] = None if d_lse is None else d_lse.swapaxes(1, 2)

    key_dtype = "float32" if targets.has_float_keys(p) else p.dtype
    results = {"dq": Struct(operands.q.shape, p.dtype)}
    results |= {f"d{name}": Struct(getattr(operands, name).shape, key_dtype) for name in "kv"}
    padded_length = native.module().padded_length(p.q_len)
    results["stats"] = Struct((p.batch, p.heads, 2, padded_length), jnp.float32)
    changes = narrowed.arrays(operands.q) if narrowed else {}
    step = "small_backward" if small.takes_backward(family, p) else "backward"
    of_bias = {}
    if "bias" in wanted and operands.bias is not None and step == "backward":
        of_bias = biases.results(family, p, operands.bias)
    arrays = call.arrays(step, scales) | given | changes
    computed = call.run(
        step, arrays, results | of_bias, deterministic=p.deterministic, as_large=p.as_large
    )
    found = {name: computed[f"d{name}"] for name in "qkv"}

    gains, exponent = narrowed.gains() if narrowed else (None, None)
    for name in sorted({"bias", "slopes", "sinks"} & wanted):
        operand = getattr(operands, name)
        if name == "sinks":
            x = _sink_gradient(family, operand, softmax, computed["stats"][:, :, 1], gains)
        elif name == "bias" and of_bias:
            x = biases.gradient(family, p, operand, computed)
        else:
            x = _score_sums(
                call, call.arrays("score_sums", scales) | given | {"gains": gains}, name
            )
        found[name] = x if exponent is None else times_power(x, exponent)
    return found


def _sink_gradient(
    family: Family, sinks: jax.Array, softmax: Arrays, delta: jax.Array, gains: jax.Array | None
) -> jax.Array:
    """A sink is a key whose value is zero. `delta` is padded, and in the kernel's order."""
    shifts, log_sums = softmax["shifts"], softmax["log_sums"]
    q_len = shifts.shape[2]
    delta = biases.in_query_order(delta, q_len) if family.on_gpu else delta[..., :q_len]
    weights = jnp.exp2((sinks[None, :, None] * _LOG2_E - shifts) - log_sums)
    sums = -(weights * delta).sum(2)
    return (sums if gains is None else sums * gains).sum(0)


def _score_sums(call: Call, arrays: Any, name: str) -> jax.Array:
    """The gradient of the bias or of the slopes."""
    p, fold = call.problem, call.family.fold
    operand = getattr(call.operands, name)
    shape = operand.shape if name == "bias" else (1, p.heads, 1, 1)
    # Where the sums are few anyway, each head of each example gets its own, to keep all cores busy.
    if shape[3] < p.kv_len:
        asked = (p.batch, p.heads, p.q_len, fold)
    elif shape[2] < p.q_len:
        asked = (p.batch, p.heads, fold, p.kv_len)
    else:
        asked = shape
    # Where they are still too few, slices of the examples that share them get their own too.
    blocks = math.prod(asked[:2]) * math.prod(-(-size // fold) for size in asked[2:])
    slices = min(p.batch // asked[0], -(-_BUSY_BLOCKS // blocks)) if call.family.on_gpu else 1
    results = {"sums": Struct((*asked[:2], slices * asked[2], asked[3]), jnp.float32)}
    attributes = {"by_distance": name == "slopes", "slices": np.int32(slices)}
    sums = call.run("score_sums", arrays, results, **attributes)["sums"]
    shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return sums.reshape(*asked[:2], slices, *asked[2:]).sum(2).sum(shared).reshape(operand.shape)

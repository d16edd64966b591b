"""Scales float32 arrays into float16 and back, so that the 16-bit GPU kernels can serve them.

float16 has the 10 bits of mantissa of TF32, which is what JAX gives float32 products on a GPU, and
the tensor cores are twice as fast on it. Only its range is smaller. So each array is multiplied by
a power of two, which is exact, that puts its largest element near the top of that range. Each key
head of each example has its own powers. An exponent `e` below means a factor of 2^e.

The scores' gradient needs more care, because cotangents differ by many orders of magnitude between
tokens. The kernel multiplies each query's by a factor of its own before rounding it. dq is simply
divided by that factor afterwards. dk sums over the queries, so there q is divided beforehand, and
the kernel multiplies the logits by the same factor to make up for it.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from levattn.backends.flash.targets import Arrays
from levattn.backends.powers import times_power, two_to
from levattn.machines import native
from levattn.problem import Problem
from levattn.problem.operands import Gradients, Operands

_TOP = 15
"""Scaled elements are below 2^15, so rounding cannot carry them past float16's 65,504."""
WEIGHT_BOOST = 13
"""The exponent for backward's weights, which in a long row would otherwise be subnormal."""
_LEAST_SHARE = -22
"""The exponent by which q is scaled down at most. More would cost its own precision."""


class Scales(NamedTuple):
    """The inputs' exponents, each int32 [batch, kv_heads]."""

    q: jax.Array
    k: jax.Array
    v: jax.Array

    @staticmethod
    def of(problem: Problem, operands: Operands) -> "Scales":
        q, k, v = (_TOP - _exponent(_over_group(problem, _peaks(x))) for x in operands[:3])
        # The output is a mean of values, times dropout's gain.
        return Scales(q, k, v + math.floor(math.log2(1 - problem.dropout_rate)))

    def narrow_inputs(self, problem: Problem, operands: Operands) -> Arrays:
        arrays = {n: _narrow(x, e) for n, x, e in zip("qkv", operands[:3], self, strict=True)}
        return arrays | {"head_scales": _per_head(problem, two_to(-self.q - self.k))}

    def widen_output(self, out: jax.Array) -> jax.Array:
        return _scaled(out.astype(jnp.float32), -self.v)


class Backward:
    """The exponents of one backward pass."""

    def __init__(
        self, problem: Problem, scales: Scales, d_out: jax.Array, d_lse: jax.Array | None
    ) -> None:
        self._problem, self._scales = problem, scales
        own = _TOP - _exponent(_over_group(problem, _peaks(d_out)))
        if d_lse is not None:  # it is scaled like d_out . v, and must stay finite
            room = 90 - scales.v - _exponent(_over_group(problem, _peaks(d_lse[..., None])))
            own = jnp.minimum(own, room)
        self._d_out = own
        self.d_out = _narrow(d_out, own)
        self.d_lse = None if d_lse is None else _scaled(d_lse[..., None], own + scales.v)[..., 0]

        # No |d_out . v - delta| of a query exceeds this.
        bound = _scaled(jnp.abs(d_out).sum(-1, keepdims=True), own + _TOP + 1)[..., 0]
        bound = bound if self.d_lse is None else bound + jnp.abs(self.d_lse)
        bound = jnp.where(jnp.isfinite(bound), bound, 0)
        self._largest = _exponent(_over_group(problem, bound))
        largest = _per_head(problem, self._largest)[:, None]
        shares = jnp.where(bound > 0, _exponent(bound) - largest, 0)
        self._shares = jnp.maximum(shares, _LEAST_SHARE)
        """[batch, q_len, heads], at most 0: the exponent of a query's bound over the largest."""
        self._factors = -(largest + self._shares)

    def narrow_output(self, out: jax.Array) -> jax.Array:
        return _narrow(out, self._scales.v)

    def query_arrays(self, q: jax.Array) -> Arrays:
        """What the main kernels take in place of forward's q and scales."""
        p, scales = self._problem, self._scales
        q = (_scaled(q, scales.q) * two_to(self._shares)[..., None]).astype(jnp.float16)
        factors = two_to(self._factors).swapaxes(1, 2).astype(jnp.bfloat16)
        padding = native.module().padded_length(p.q_len) - p.q_len
        return {
            "q": q,
            "query_factors": jnp.pad(factors, ((0, 0), (0, 0), (0, padding))),
            "head_scales": _per_head(p, two_to(self._largest - scales.q - scales.k)),
        }

    def widen_gradients(self, found: Gradients) -> Gradients:
        scales = self._scales
        dq = found["q"] * two_to(self._shares)[..., None]
        return {
            "q": _scaled(dq, self._largest - self._scores - scales.k),
            "k": _scaled(found["k"], self._largest - self._scores - scales.q),
            "v": _scaled(found["v"], -WEIGHT_BOOST - self._d_out),
        }

    def gains(self) -> tuple[jax.Array, jax.Array]:
        """[batch, heads] factors, and one exponent for all, that undo the scores' gradient's."""
        common = -self._scores.min()
        return _per_head(self._problem, two_to(-self._scores - common)), common

    @property
    def _scores(self) -> jax.Array:
        """Of the scores' gradient, before the queries' factors."""
        return WEIGHT_BOOST + self._d_out + self._scales.v


def _exponent(x: jax.Array) -> jax.Array:
    """The least e with x < 2^e, for x > 0. Zero gets 0, as any factor suits it."""
    return jnp.where(x > 0, (jax.lax.bitcast_convert_type(x, jnp.int32) >> 23) - 126, 0)


def _peaks(x: jax.Array) -> jax.Array:
    """The largest finite magnitude in each head's row."""
    return jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(-1)


def _over_group(problem: Problem, x: jax.Array) -> jax.Array:
    """[batch, length, heads or kv_heads] to its maximum for each [batch, kv_heads]."""
    return x.max(1).reshape(problem.batch, problem.kv_heads, -1).max(2)


def _per_head(problem: Problem, x: jax.Array) -> jax.Array:
    return jnp.repeat(x, problem.group, axis=1)


def _scaled(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """For x [batch, length, heads or kv_heads, size] and an exponent [batch, kv_heads]."""
    exponent = jnp.repeat(exponent, x.shape[2] // exponent.shape[1], axis=1)
    return times_power(x, exponent[:, None, :, None])


def _narrow(x: jax.Array, exponent: jax.Array) -> jax.Array:
    return _scaled(x, exponent).astype(jnp.float16)

"""An `attention_fn` for Flax's NNX and Linen modules. It does not import Flax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from levattn import operations, settings
from levattn.adapters import batches
from levattn.problem import arguments
from levattn.serve import serve


# Linen passes only the arguments that the signature names, so those that we refuse are here too.
def flax_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: PrecisionLike = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    backend: str | None = None,
) -> jax.Array:
    """The signature and meaning of Flax's `dot_product_attention`.

    As in Flax, `deterministic` turns dropout off. The softmax is always in float32. A query that
    sees no key gives zeros, where Flax gives the values' mean.
    """
    refused = {
        "sow_weights": module,
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    if names := [name for name, given in refused.items() if given is not None]:
        raise NotImplementedError(
            f"{names[0]} needs the whole matrix of attention weights, which levattn never makes. "
            "Fix: leave it unset, or use Flax's own attention_fn for this module"
        )
    if promote_dtype is not None:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    elif dtype is None:
        dtype = jnp.result_type(query, key, value, float)
    query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))

    batch = batches.axes_of(query, key, value)
    shape = (*query.shape[:-1], value.shape[-1])
    if batches.is_empty(query, value):
        return jnp.zeros(shape, query.dtype)
    given = {"q": query, "k": key, "v": value, "bias": bias, "mask": mask}
    arrays: Any = {
        name: batches.flatten(name, x, batch) for name, x in given.items() if x is not None
    }
    if mask is not None:  # Flax's helpers make masks of floats
        arrays["mask"] = arrays["mask"].astype(bool)
    problem, operands = arguments.normalise(
        **arrays,
        causal=is_causal,
        dropout_rate=0.0 if deterministic else dropout_rate,
        dropout_key=dropout_rng,
        share_dropout=broadcast_dropout,
        precision=precision,
    )
    return serve(operations.DENSE, problem, operands, settings.for_call(backend)).out.reshape(shape)

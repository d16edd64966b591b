"""An `attention_fn` for Flax's NNX and Linen modules. It does not import Flax."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from levattn import api
from levattn.adapters import batches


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
    given = {"q": query, "k": key, "v": value, "bias": bias, "mask": mask}
    arrays = {name: batches.flatten(name, x, batch) for name, x in given.items() if x is not None}
    if mask is not None:  # Flax's helpers make masks of floats
        arrays["mask"] = arrays["mask"].astype(bool)
    rate = 0.0 if deterministic else dropout_rate
    attend: Callable[..., jax.Array] = functools.partial(
        api.attention,
        causal=is_causal,
        dropout_rate=rate,
        dropout_key=dropout_rng,
        precision=precision,
        backend=backend,
    )
    out = _head_by_head(attend, arrays) if rate and broadcast_dropout else attend(**arrays)
    return out.reshape(*query.shape[:-1], -1)


def _head_by_head(attend: Callable[..., jax.Array], arrays: dict[str, jax.Array]) -> jax.Array:
    """Each head of each example is a call of its own with one key, so all drop the same weights."""
    batch, _, heads, _ = arrays["q"].shape
    stacked = {}
    for name, x in arrays.items():
        by_head = x if name in ("bias", "mask") else x.swapaxes(1, 2)
        if name in ("k", "v"):
            by_head = jnp.repeat(by_head, heads // x.shape[2], axis=1)
        stacked[name] = by_head

    def one(arrays: dict[str, jax.Array]) -> jax.Array:
        as_calls = {n: x[None, :, None] if n in ("q", "k", "v") else x for n, x in arrays.items()}
        return attend(**as_calls)[0, :, 0]

    def over_first_axis(function: Callable[..., jax.Array], size: int) -> Callable[..., jax.Array]:
        def mapped(arrays: dict[str, jax.Array]) -> jax.Array:
            axes = {name: 0 if len(x) > 1 or size == 1 else None for name, x in arrays.items()}
            arrays = {name: x[0] if axes[name] is None else x for name, x in arrays.items()}
            return jax.vmap(function, (axes,))(arrays)

        return mapped

    return over_first_axis(over_first_axis(one, heads), batch)(stacked).swapaxes(1, 2)

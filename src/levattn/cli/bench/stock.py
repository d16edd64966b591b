"""Levanter's own attention, called as its Llama calls it."""

from typing import Any

import jax

from levattn import settings
from levattn.problem import PagedProblem, Problem
from levattn.problem.paged import PagedOperands


def swap_layout(arrays: Any) -> Any:
    """Between our [batch, length, heads, size] and Levanter's [batch, heads, length, size].

    Stock is half as slow again on ours.
    """
    return jax.tree.map(lambda x: x.swapaxes(1, 2) if x.ndim == 4 else x, arrays)


def attend(problem: Problem, **call: Any) -> jax.Array:
    """For the keywords of `levattn.attention`, but with q, k, v and the result in its layout.

    A mask or a bias must have its named axes.
    """
    import haliax as hax
    from levanter.layers.attention import AttentionMask, dot_product_attention

    heads = ("kv_head", "q_heads_per_group")
    q_axes = ("batch", *heads, "position", "head_size")
    kv_axes = ("batch", "kv_head", "key_position", "head_size")

    mask = AttentionMask(
        is_causal=problem.causal,
        sliding_window=problem.window,
        bidirectional_window=problem.bidirectional_window,
        causal_offset=hax.named(call["causal_offset"], ()) if "causal_offset" in call else None,
        explicit_mask=call.get("mask"),
    )
    if problem.packed:
        q_ids, kv_ids = call["segment_ids"]
        mask = mask.with_segment_ids(
            hax.named(q_ids, ("batch", "position")), hax.named(kv_ids, ("batch", "key_position"))
        )
    q = call["q"].reshape(problem.batch, problem.kv_heads, problem.group, problem.q_len, -1)
    sinks = hax.named(call["sinks"].reshape(q.shape[1:3]), heads) if problem.has_sinks else None
    with settings.using(settings.Settings()):
        out = dot_product_attention(
            "position",
            "key_position",
            "head_size",
            hax.named(q, q_axes),
            hax.named(call["k"], kv_axes),
            hax.named(call["v"], kv_axes),
            mask=mask,
            bias=call.get("bias"),
            dropout=problem.dropout_rate,
            inference=not problem.dropout_rate,
            prng=call.get("dropout_key"),
            logits_soft_cap=problem.soft_cap,
            scaling_factor=problem.scale,
            attn_sink=sinks,
        )
    return out.rearrange(q_axes).array.reshape(*call["q"].shape[:3], -1)


def attend_paged(problem: PagedProblem, operands: PagedOperands) -> jax.Array:
    import haliax as hax
    from levanter.layers.attention import ragged_paged_attention

    if problem.window or problem.has_sinks:
        raise NotImplementedError("Levanter's paged attention has no window and no sinks")
    q = operands.q.reshape(problem.tokens, problem.kv_heads, problem.group, -1)
    with settings.using(settings.Settings()):
        out = ragged_paged_attention(
            hax.named(q, ("position", "kv_head", "q_heads_per_group", "head_size")),
            hax.named(operands.kv_pages, ("page", "slot", "kv_head", "head_size")),
            hax.named(operands.kv_lens, "seq"),
            hax.named(operands.page_indices, ("seq", "page")),
            hax.named(operands.cu_q_lens, "seq"),
            operands.num_seqs,
            sm_scale=problem.scale,
            soft_cap=problem.soft_cap,
        )
    return out.array.reshape(operands.q.shape)


FOR: dict[type, Any] = {Problem: (attend, swap_layout), PagedProblem: (attend_paged, lambda x: x)}
"""The function for each operation, and the change between our layout and its own."""

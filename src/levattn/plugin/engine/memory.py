"""Makes a cache that fills the card work."""

import dataclasses
from typing import Any

import haliax as hax
import jax
from levanter.inference.utils import INVALID
from levanter.layers.kv_cache import ListCache
from levanter.utils.jax_utils import estimated_free_device_memory

_GIB = 2**30


def reset(stock: Any, engine: Any) -> None:
    """Levanter zeroes a second cache beside the first. No slot is read before it is written."""
    cache = engine.gen_state.cache
    engine.gen_state = dataclasses.replace(engine.gen_state, cache=ListCache(()))
    try:
        stock(engine)
    finally:
        engine.gen_state = dataclasses.replace(engine.gen_state, cache=cache)


def count_pages(stock: Any, model: Any, config: Any, *args: Any, **kwargs: Any) -> int:
    """Leaves room for a prefill, which makes logits for `max_prefill_size` tokens."""
    free = [estimated_free_device_memory(device) for device in jax.local_devices()]
    if None not in free:
        tokens = config.max_prefill_size or config.max_seq_len
        # The layers' scratch arrays are gone when the logits are made, so the larger counts.
        widest = max(model.Vocab.size, 3 * getattr(model.config, "intermediate_dim", 0))
        width = max(x.dtype.itemsize for x in jax.tree.leaves(model) if isinstance(x, jax.Array))
        scratch = 1 + 1.25 * tokens * widest * width / _GIB
        share = 1 - scratch / max(min(free), 1)
        if 0 < share < config.hbm_utilization:  # below 0 only a sharded prefill can fit
            config = dataclasses.replace(config, hbm_utilization=share)
    return stock(model, config, *args, **kwargs)


def pages_and_slots(stock: Any, batch: Any) -> Any:
    """In a cache of over 2,000,000 tokens, one real place is Levanter's mark for no place."""
    places, (pages, slots) = batch.new_token_dests, stock(batch)
    is_real = hax.arange(places.resolve_axis("position")) < batch.num_new_tokens
    is_lost = is_real & (places == INVALID)
    page, slot = divmod(INVALID, batch.page_size)
    return hax.where(is_lost, page, pages), hax.where(is_lost, slot, slots)

"""All that knows Levanter. Importing this package does not import Levanter; its modules do."""

import sys

from _levattn_hook import after_import
from levattn.plugin import harness


def activate() -> None:
    """Route Levanter's attention calls through us: now, or as soon as Levanter is imported."""
    after_import("levanter.layers.attention", _route_named)
    after_import("levanter.grug.attention", _route_grug)
    after_import("levanter.layers.kv_cache", _route_cache_write)
    after_import("levanter.trainer", _route_initialize)
    after_import("levanter.eval_harness", harness.mend)
    harness.mend()  # it may be the main program


def _route_named() -> None:
    from levanter.layers.attention import dot_product_attention, ragged_paged_attention

    from levattn.plugin import named, paged, routing

    routing.install(dot_product_attention, named)
    routing.install(ragged_paged_attention, paged)


def _route_grug() -> None:
    from levanter.grug.attention import attention

    from levattn.plugin import grug, routing

    routing.install(attention, grug)


def _route_cache_write() -> None:
    from levanter.layers import kv_cache

    from levattn.plugin import cache_write, routing

    # If a later release has no such function, its own write stays, which is right if slow.
    if stock := getattr(kv_cache, "kv_update_unified_prefix", None):
        routing.replace(stock, cache_write.route(stock))


def _route_initialize() -> None:
    from levattn.plugin import carrier, routing

    stock = sys.modules["levanter.trainer"].initialize
    routing.replace(stock, carrier.route_initialize(stock))

"""All that knows Levanter. Importing this package does not import Levanter; its modules do."""

from _levattn_hook import after_import


def activate() -> None:
    """Route Levanter's attention calls through us: now, or as soon as Levanter is imported."""
    after_import("levanter.layers.attention", _route_named)
    after_import("levanter.grug.attention", _route_grug)


def _route_named() -> None:
    from levanter.layers.attention import dot_product_attention

    from levattn.plugin import named, routing

    routing.install(dot_product_attention, named)


def _route_grug() -> None:
    from levanter.grug.attention import attention

    from levattn.plugin import grug, routing

    routing.install(attention, grug)

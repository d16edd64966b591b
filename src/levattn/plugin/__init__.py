"""All that knows Levanter. Importing this package does not import Levanter; its modules do."""

from _levattn_hook import after_import


def activate() -> None:
    """Route Levanter's attention calls through us: now, or as soon as Levanter is imported."""
    after_import("levanter.layers.attention", _install_routing)


def _install_routing() -> None:
    from levattn.plugin import routing

    routing.install()

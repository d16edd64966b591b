"""A part of the package imports only what lies below it, as docs/architecture.md lists them."""

import ast
from pathlib import Path

import pytest

import levattn

PACKAGE = Path(levattn.__file__).parent
LAYERS = [
    ("__init__", "__main__", "demo", "launch"),
    ("cli",),
    ("plugin", "adapters"),
    ("api", "decision_log", "nvidia"),
    ("selection", "sharding"),
    ("backends",),
    ("problem",),
    ("machines", "settings"),
    ("objection", "request"),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
UPWARD = {("api", "plugin")}
"""`enable` and `configure` load the plugin when they are called."""


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "levattn":
            yield from node.module.split(".")[1:2] or [alias.name for alias in node.names]


@pytest.mark.parametrize(
    "path", sorted(PACKAGE.rglob("*.py")), ids=lambda p: str(p.relative_to(PACKAGE))
)
def test_imports_point_down(path):
    part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    others = set(imported_parts(path)) - {part}
    assert [o for o in others if DEPTH[o] <= DEPTH[part] and (part, o) not in UPWARD] == []

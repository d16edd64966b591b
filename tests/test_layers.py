"""The package's imports, those inside functions too: no cycles, and none that points upward."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import levattn
from levattn import jax_private
from levattn.plugin import table

SOURCE = Path(levattn.__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*(SOURCE / "levattn").rglob("*.py"), SOURCE / "_levattn_hook.py"]
}
PAGE = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
ROWS = re.findall(r"^\| (`.*?`) \|", PAGE.split("\n## ")[0], re.M)
DEPTH = {
    name.removesuffix("/").removesuffix(".py"): depth
    for depth, row in enumerate(ROWS)
    for name in re.findall(r"`(.*?)`", row)
}


def imports(module):
    """With the modules that it loads by name."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            inside = [f"{node.module}.{alias.name}" for alias in node.names]
            found |= {name if name in MODULES else node.module for name in inside}
        elif isinstance(node, ast.Constant) and str(node.value).startswith("levattn."):
            found.add(node.value)
    if module == "levattn.plugin.table":
        found |= {f"levattn.plugin.{p.replacement.split(':')[0]}" for p in table.PATCHES}
    return found


def part(module):
    return module.removeprefix("levattn.").split(".")[0] if module != "levattn" else "__init__"


def test_no_cycles():
    # `doctor` names its checks to start them in another process.
    graph = {m: imports(m) & MODULES.keys() - {"levattn.cli.doctor.checks"} for m in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(MODULES)


def test_imports_point_down_the_manuals_map():
    assert set(DEPTH) == set(map(part, MODULES))
    upward = [
        (module, other)
        for module in MODULES
        for other in imports(module) & MODULES.keys()
        if part(other) != part(module) and DEPTH[part(other)] <= DEPTH[part(module)]
    ]
    assert upward == []


def test_only_one_module_names_jaxs_private_ones_and_none_walks_the_stack():
    texts = {module: path.read_text() for module, path in MODULES.items()}
    assert [m for m, text in texts.items() if "jax._src" in text] == ["levattn.jax_private"]
    assert [
        m for m, text in texts.items() if re.search("currentframe|_getframe|f_back", text)
    ] == []


@pytest.mark.parametrize("name", jax_private.NAMES)
def test_each_private_name_is_there_and_its_loss_is_explained(name, monkeypatch):
    getattr(jax_private, name)
    monkeypatch.setitem(jax_private.NAMES, name, "jax._src.core:moved")
    with pytest.raises(ImportError, match=r"needs jax._src.core:moved, which JAX .* Fix: "):
        getattr(jax_private, name)
    assert jax_private.vmapped_axes() == ((), ())

"""The table of patches, and the mechanism that applies it."""

import importlib
import pkgutil
import sys
import types
from pathlib import Path

import pytest

import levattn
from levattn.plugin import patching, table

pytest.importorskip("levanter")

PAGE = (Path(__file__).parents[2] / "docs/patches.md").read_text()


@pytest.mark.parametrize("patch", table.PATCHES, ids=lambda patch: patch.target)
def test_each_row_is_applied_and_in_the_manual(patch):
    importlib.import_module(patch.module)
    assert patching.outcomes[patch] == "applied"
    assert callable(pkgutil.resolve_name(patch.target).levattn_stock)
    assert callable(pkgutil.resolve_name(f"levattn.plugin.{patch.replacement}"))
    assert f"| `{patch.target}` | {patch.reason} |" in PAGE


def test_the_manual_has_no_other_rows():
    assert PAGE.count("\n| `") == len(table.PATCHES)


def test_another_librarys_function_is_replaced_only_in_levanter():
    import draccus
    import levanter.config

    assert levanter.config.parse.levattn_stock is draccus.parse


def test_a_target_that_is_gone_is_reported_and_harms_nothing(monkeypatch):
    monkeypatch.setattr(patching, "_patches", [])
    patching.apply([gone := patching.Patch("levanter:Missing.method", "runs:main", "")])
    assert patching.outcomes.pop(gone).startswith("not applied")


@pytest.mark.parametrize("fails_once", [False, True])
def test_a_module_whose_import_loads_the_plugin_is_patched(monkeypatch, tmp_path, fails_once):
    patch = patching.Patch("half_imported:Model.method", "runs:main", "")
    steps = [lambda: patching.apply([patch])] + [lambda: 1 / 0] * fails_once
    source = "import early\nwhile early.steps: early.steps.pop(0)()\n"
    (tmp_path / "half_imported.py").write_text(source + "class Model:\n  def method(self): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "early", types.SimpleNamespace(steps=steps))
    monkeypatch.setattr(patching, "_patches", [])
    monkeypatch.setattr(patching, "outcomes", {})
    if fails_once:
        with pytest.raises(ZeroDivisionError):
            importlib.import_module(patch.module)
    importlib.import_module(patch.module)
    assert hasattr(sys.modules.pop(patch.module).Model.method, "levattn_stock")
    assert patching.outcomes == {patch: "applied"}


def test_a_module_that_is_the_main_program_is_patched_when_its_run_starts(monkeypatch):
    import levanter.config

    class LevanterHarnessLM:
        axis_resources = "mapping"

        def generate_until(self):
            return self.compute_axis_resources

    program = types.ModuleType("__main__")
    program.__spec__ = types.SimpleNamespace(name="levanter.eval_harness")
    program.LevanterHarnessLM = LevanterHarnessLM
    monkeypatch.setitem(sys.modules, "__main__", program)
    monkeypatch.setattr(patching, "outcomes", {})
    levanter.config.main(print)
    levattn.enable("auto")
    assert hasattr(LevanterHarnessLM.generate_until, "levattn_stock")

"""The pages on backends and the API say what the code does."""

import inspect
import os
import re
import subprocess

import pytest

import levattn
from levattn import cli, settings
from levattn.machines.described import MACHINES
from support import support_table

DOCS = support_table.PAGE.parent


def test_the_support_tables_are_current():
    page = support_table.PAGE.read_text()
    assert page == support_table.updated(page), "run `python tests/support/support_table.py`"


@pytest.mark.parametrize("name", ["python-api.md", "architecture.md", "generation.md"])
def test_the_examples_run(name):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)
    assert any("assert" in example for example in examples)
    try:
        exec("\n".join(examples), {})
    finally:
        settings.enable(None)


@pytest.mark.parametrize(
    ("function", "name"), [("attention", "python-api.md"), ("paged_attention", "generation.md")]
)
def test_every_argument_is_documented(function, name):
    page, parameters = (
        (DOCS / name).read_text(),
        inspect.signature(getattr(levattn, function)).parameters,
    )
    assert [p for p in parameters if f"`{p}`" not in page] == []


def test_every_variable_is_in_the_table():
    source = "".join(path.read_text() for path in (DOCS.parent / "src").rglob("*.py"))
    table = (DOCS / "configuration.md").read_text().split("## Environment variables")[1]
    assert [name for name in re.findall(r"LEVATTN_\w+", source) if f"`{name}" not in table] == []


def test_the_help_lists_every_machine(capsys):
    with pytest.raises(SystemExit):
        cli.main(["explain", "--help"])
    assert set(MACHINES) <= set(re.findall(r"\w+", capsys.readouterr().out))


def test_the_gpu_checks_have_the_documented_stages_and_need_a_gpu():
    def refusal(*stages):
        command = [DOCS.parent / "scripts/check-gpu", *stages]
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 2
        return result.stderr

    documented = re.findall(r"^\| `(\w+)` \|", (DOCS / "kernels.md").read_text(), re.M)
    assert refusal("typo").split("Valid names:")[1].split() == documented
    assert "JAX finds no NVIDIA GPU" in refusal(*documented)

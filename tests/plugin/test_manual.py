"""The examples and links of the README and of the pages on configuration and scaling."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "docs/configuration.md", ROOT / "docs/scaling.md"]


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("text", examples("yaml"))
def test_yaml_examples_parse(text, tmp_path):
    kind = pytest.importorskip("levanter.main.train_lm").TrainLmConfig
    from levattn.plugin.config import parse

    (tmp_path / "run.yaml").write_text(text)
    assert parse(kind, tmp_path / "run.yaml", []).attention_backend in ("auto", ["flash", "cudnn"])


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_hold(code, devices):
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert targets and not [target for target in targets if not (page.parent / target).exists()]

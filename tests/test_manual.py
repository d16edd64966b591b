"""The examples and links of the README and the docs. `test_docs.py` has those without Levanter."""

import importlib.util
import re
import shlex
from pathlib import Path

import pytest

from levattn import cli

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def examples(language, pages=PAGES):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in pages
        for number, code in enumerate(blocks(page, language))
    ]


@pytest.fixture
def output_of(capsys, monkeypatch):
    pytest.importorskip("levanter")
    monkeypatch.chdir(ROOT)

    def run(command):
        assert cli.main(shlex.split(command)[1:]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("text", examples("yaml"))
def test_yaml_examples_parse(text, tmp_path):
    kind = pytest.importorskip("levanter.main.train_lm").TrainLmConfig
    from levanter.config import parse

    (tmp_path / "run.yaml").write_text(text)
    assert parse(kind, tmp_path / "run.yaml", []).attention_backend in ("auto", ["flash", "cudnn"])


@pytest.mark.parametrize(
    "code",
    examples(
        "python", [README, *(ROOT / f"docs/{name}.md" for name in ("scaling", "configuration"))]
    ),
)
def test_python_examples_hold(code, devices):
    if "levanter" in code:
        pytest.importorskip("levanter")
    assert "assert " in code
    exec(code, {})


@pytest.mark.parametrize("session", examples("console"))
def test_console_examples_print_what_they_show(session, output_of):
    command, _, shown = session.removeprefix("$ ").partition("\n")
    assert output_of(command) == shown


def test_the_readmes_decision_is_real(output_of):
    (command,) = re.findall(r"`(levattn explain configs/.*?)`", README.read_text())
    decision = output_of(command).split("\n\n")[-1]
    assert decision.startswith("levattn: using") and decision in README.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_commands_name_what_exists(page):
    text = page.read_text()
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M)) <= set(targets)
    paths = re.findall(r"\b(?:benchmarks|configs|examples|csrc|scripts|tests)/[\w./-]*\w", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    modules = re.findall(r"python -m (levattn[\w.]*)", text)
    assert [name for name in modules if not importlib.util.find_spec(name)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if f"](docs/{p.name}) |" not in README.read_text()] == []

"""The start-up hook and the launcher, each in a fresh interpreter."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("levanter")

SOURCE = Path(__file__).parents[2] / "src"
PROGRAM = """
from dataclasses import dataclass
import levanter.config
from jax._src import xla_bridge

@dataclass
class Config:
    seed: int = 0

@levanter.config.main
def main(config: Config):
    print("parsed", config, "devices touched:", xla_bridge.backends_are_initialized())

main()
"""


def python(*arguments, folder=None, **variables):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path


def test_the_hook_runs_at_start_up_and_loads_nothing_else():
    times = python("-X", "importtime", "-c", "pass").stderr
    assert "_levattn_hook" in times and not re.search(r"\| +(jax|levanter|levattn|numpy)\b", times)
    # Without `site`, as an editable install's own finder imports more.
    program = """
import os, sys
before = set(sys.modules)
import _levattn_hook
_levattn_hook.start()
print(*set(sys.modules) - before)
"""
    assert python("-S", "-c", program, PYTHONPATH=str(SOURCE)).stdout.split() == ["_levattn_hook"]


def test_parsing_touches_no_device_and_an_unused_key_is_reported(folder):
    done = python("program.py", "--attention_backend", "flash", folder=folder)
    assert "attention_backend='flash'" in done.stdout
    assert "devices touched: False" in done.stdout
    assert "attention_backend is flash, but no attention call was routed" in done.stderr


def test_the_off_switch(folder):
    done = python("program.py", "--attention_backend", "flash", folder=folder, LEVATTN_DISABLE="1")
    assert "unrecognized arguments: --attention_backend" in done.stderr


def test_a_broken_plugin_does_not_stop_a_run_without_the_key(folder):
    hide = "import sys; sys.modules['levattn.plugin'] = None; import program"
    done = python("-c", hide, folder=folder)
    assert "parsed Config(seed=0)" in done.stdout
    assert "levattn: the plugin did not load" in done.stderr


def test_the_launcher_works_where_no_pth_file_is_read(folder):
    path = os.pathsep.join([str(SOURCE), *sys.path])
    arguments = ["-S", "-m", "levattn.launch", "program", "--attention_backend", "cudnn"]
    done = python(*arguments, folder=folder, PYTHONPATH=path)
    assert "attention_backend='cudnn'" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--config_path", "x"], "must name a module"), (["no.such"], "no module named 'no.such'")],
)
def test_the_launcher_explains_a_bad_command(arguments, message):
    done = python("-m", "levattn.launch", *arguments)
    assert done.returncode == 1 and message in done.stderr


def test_enable_may_come_before_levanters_import():
    program = """
import sys, levattn
levattn.enable("reference")
assert "levanter" not in sys.modules
from levanter.models import gpt2, snowball
print(gpt2.dot_product_attention.levattn_stock.__name__, snowball.attention.levattn_stock.__name__)
"""
    done = python("-c", program)
    assert done.stdout.split() == ["dot_product_attention", "attention"], done.stderr

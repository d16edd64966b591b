"""`levattn mesh`, on CPU devices."""

import json

import jax
import pytest

from levattn import cli
from levattn.cli import mesh
from levattn.sharding.context.halo import Halo
from levattn.trials import running

pytestmark = pytest.mark.usefixtures("devices")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(running, "_SECONDS_A_TURN", 0)


def test_every_split_agrees_with_one_device(capsys):
    assert cli.main(["mesh", "--length", "32", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["meshes"]
    assert {"data 4", "model 4", "context 4, halo"} < {row["mesh"] for row in rows}
    assert all(row["agrees"] and row["ms"] > 0 for row in rows)


def test_one_missing_key_fails_the_check(monkeypatch, capsys):
    monkeypatch.setattr(mesh, "_splits", lambda count: [mesh._Split((1, count, 1), "halo")])
    monkeypatch.setattr(Halo, "reach", (2, 0))  # the window of 4 needs 3
    assert cli.main(["mesh", "--length", "64"]) == 1
    assert "False" in capsys.readouterr().out


def test_what_cannot_run_is_named(monkeypatch, capsys):
    assert cli.main(["mesh", "--length", "30"]) == 2
    assert "a multiple of the 4 devices, got 30" in capsys.readouterr().err
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    assert cli.main(["mesh"]) == 2
    assert "needs several devices" in capsys.readouterr().err

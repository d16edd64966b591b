"""Runs that start from Python: the variable, `configure`, and configs that are sent to workers."""

import dataclasses
import os
import pickle
import subprocess
import sys

import jax
import pytest

import levattn
from levattn import decision_log, settings

hax = pytest.importorskip("haliax")

import levanter.trainer
from levanter.layers import attention as layers
from levanter.main.train_lm import TrainLmConfig
from levanter.models.llama import LlamaConfig

from levattn.plugin import config as plugin


def asked():
    return str(settings.current().request)


def attend(**options):
    q, k = (hax.zeros({name: 4, "size": 8}) for name in ("query", "key"))
    jax.eval_shape(lambda: layers.dot_product_attention("query", "key", "size", q, k, k, **options))


@pytest.fixture
def run(monkeypatch):
    """The first thing that Levanter's programs do, without devices or trackers."""
    monkeypatch.setattr(levanter.trainer.TrainerConfig, "initialize", lambda self: None)
    monkeypatch.setattr(levanter.tracker, "log_configuration", lambda config: None)
    return lambda config: levanter.trainer.initialize(config) or asked()


def sent(backend):
    """A config as a worker that has enabled nothing receives it."""
    data = pickle.dumps(
        dataclasses.replace(levattn.configure(TrainLmConfig(), backend), data_seed=3)
    )
    settings.replace(None)
    return data


def test_the_config_being_run_wins_on_a_reused_worker(run):
    first, second = (pickle.loads(data) for data in (sent("flash"), sent(["cudnn", "reference"])))
    assert asked() == "[cudnn, reference]" and isinstance(first, TrainLmConfig)
    assert (run(first), run(second), run(first)) == ("flash", "[cudnn, reference]", "flash")
    assert run(first.trainer) == "flash"
    assert run(TrainLmConfig()) == "None"


def test_a_launchers_keys_reach_the_config_inside_it(run):
    pickle.loads(sent("flash"))
    assert run(TrainLmConfig()) == "flash"


def test_a_call_of_enable_outlasts_configs_that_are_not_run(run):
    data = sent("flash")
    levattn.enable("reference")
    config = pickle.loads(data)
    assert run(TrainLmConfig()) == "reference"
    assert run(levattn.configure(config, "cudnn", deterministic=True)) == "cudnn"
    assert settings.current().deterministic and config.attention_backend == "flash"


def test_the_variable_does_what_the_key_does_unless_it_is_outranked(monkeypatch):
    monkeypatch.setenv("LEVATTN_BACKEND", " Reference ")
    assert plugin.parse(TrainLmConfig, None, []).attention_backend == "reference"
    plugin.parse(TrainLmConfig, None, ["--attention_backend", "flash"])
    assert asked() == "flash"
    levattn.enable("cudnn")
    assert type(plugin.parse(TrainLmConfig, None, [])) is TrainLmConfig and asked() == "cudnn"

    settings.replace(None)
    monkeypatch.setenv("LEVATTN_BACKEND", "flsh")
    with pytest.raises(ValueError, match=r"LEVATTN_BACKEND: .*Did you mean 'flash'"):
        asked()


@pytest.mark.parametrize("enabled", [False, True])
def test_our_backend_in_levanters_field_is_an_error(enabled):
    if enabled:
        levattn.enable("auto")
    with pytest.raises(TypeError, match=r'Fix: .*levattn\.configure\(config, "flash"\)'):
        attend(attn_backend=levattn.AttentionBackend.FLASH)
    assert not decision_log.decisions()


def test_configure_checks_its_input():
    with pytest.raises(TypeError, match="must be a config"):
        levattn.configure({"model": {}})
    with pytest.raises(ValueError, match=r"model\.attn_backend is vanilla"):
        levattn.configure(
            TrainLmConfig(model=LlamaConfig(attn_backend=layers.AttentionBackend.VANILLA))
        )


WORKER = """
import pickle, sys
import haliax as hax
from levanter.layers.attention import dot_product_attention

def attend(length):
    q, k = (hax.zeros({name: length, "size": 8}) for name in ("query", "key"))
    dot_product_attention("query", "key", "size", q, k, k)

attend(4)
pickle.load(sys.stdin.buffer)
attend(5)
"""


def test_a_real_worker_that_never_names_levattn():
    variables = os.environ | {"LEVATTN_BACKEND": "reference", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", WORKER]
    done = subprocess.run(command, input=sent("flash"), env=variables, capture_output=True)
    log = done.stderr.decode()
    assert "using reference for float32 q[1,4,1,8]" in log, log
    assert "using flash for float32 q[1,5,1,8]" in log, log

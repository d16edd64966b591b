"""The advice to save attention's result: when it is given, and that it can be followed."""

import json
import logging

import pytest
import yaml

import levattn
from levattn import cli
from levattn.objection import warn_once
from levattn.plugin import runs

train_lm = pytest.importorskip("levanter.main.train_lm")

MODEL = {"type": "llama", "max_seq_len": 32768, "num_layers": 8, "hidden_dim": 2048}
MODEL |= {"num_heads": 16, "num_kv_heads": 8}


@pytest.fixture
def advice(tmp_path, capsys):
    def explain(model=(), **keys):
        config = {"attention_backend": "auto", "model": MODEL | dict(model), **keys}
        config["trainer"] = {"mp": "p=f32,c=bfloat16", "train_batch_size": 1}
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
        assert cli.main(["explain", str(tmp_path / "run.yaml"), "--device", "h100", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["advice"]

    return explain


def test_it_gives_the_cost_and_lines_that_end_it(advice):
    text = advice()
    assert "rows of 32768 tokens" in text and "takes 2 GiB" in text
    assert "takes 1 GiB" in advice(attention_precise_gradients=False)
    assert advice(yaml.safe_load(text.partition("Add:")[2])["model"]) is None


@pytest.mark.parametrize(
    "changes",
    [
        {"train_seq_len": 4096},
        {"model": {"gradient_checkpointing": False}},
        {"attention_backend": "levanter"},
    ],
    ids=str,
)
def test_there_is_none_where_nothing_is_gained(advice, changes):
    assert advice(**changes) is None


def test_a_run_logs_it_once_and_only_with_our_key(caplog):
    from levanter.models.llama import LlamaConfig

    warn_once.cache_clear()
    stock = train_lm.TrainLmConfig(model=LlamaConfig(max_seq_len=32768))
    for config in (stock, *[levattn.configure(stock)] * 2):
        with caplog.at_level(logging.INFO, "levattn"):
            runs.initialize(lambda config: None, config)
        assert caplog.text.count("save_block_internals") == (config is not stock)
    runs.initialize(lambda config: None, stock)

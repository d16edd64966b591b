"""The configs for real weights, beside stock Levanter. They run only with --hub."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("levanter")

import yaml

from levattn.demo import corpus
from levattn.demo.trainer import Trainer, load_config, offline_environment

CONFIGS = Path(__file__).parents[2] / "configs"
ONE_CPU_ONLINE = {"HF_HUB_OFFLINE": "0", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}


def first_loss(root, config, **variables):
    with Trainer(root, launcher=False, variables=variables | ONE_CPU_ONLINE) as trainer:
        return next(trainer.train(config)).loss, trainer.log.decisions()


@pytest.mark.hub
def test_the_first_loss_is_stocks(tmp_path):
    corpus.prepare(tmp_path)
    config = load_config(CONFIGS / "finetune_smollm2.yaml")
    config["trainer"] |= {"mp": "f32", "train_batch_size": 1}
    ours, (decision,) = first_loss(tmp_path, config)
    del config["attention_backend"]
    stock, no_decisions = first_loss(tmp_path, config, LEVATTN_DISABLE="1")
    print(f"first loss: {ours} with levattn, {stock} in stock Levanter")

    assert "using flash for float32 q[1,1024,9,64] kv_heads=3 causal packed" in decision
    assert not no_decisions
    assert stock < 4  # weights that had not loaded would give ln(49152) = 10.8
    assert ours == pytest.approx(stock, rel=2e-5)  # they differ only in the order of their sums


def sample(root, config):
    (root / "config.yaml").write_text(yaml.safe_dump(config))
    done = subprocess.run(
        [sys.executable, "-m", "levanter.main.sample_lm", "--config_path", "config.yaml"],
        cwd=root,
        env=offline_environment(root) | ONE_CPU_ONLINE,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return re.findall(r"Tokens for sequence .*", done.stdout), done.stdout + done.stderr


@pytest.mark.hub
def test_greedy_sampling_gives_stocks_tokens(tmp_path):
    config = load_config(CONFIGS / "sample_smollm2.yaml") | {"temperature": 0.0}
    config["trainer"]["mp"] = "f32"
    ours, log = sample(tmp_path, config)
    del config["attention_backend"]
    stock, stock_log = sample(tmp_path, config)

    assert "using flash for paged float32 q[8,9,64]" in log and "levattn:" not in stock_log
    assert len(ours) == 3 and ours == stock
    assert "Paris" in log

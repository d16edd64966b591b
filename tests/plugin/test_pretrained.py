"""The fine-tuning config on real weights, beside stock Levanter. It runs only with --hub."""

from pathlib import Path

import pytest

pytest.importorskip("levanter")

from levattn.demo import corpus
from levattn.demo.trainer import Trainer, load_config

CONFIG = Path(__file__).parents[2] / "configs/finetune_smollm2.yaml"


def first_loss(root, config, **variables):
    variables |= {"HF_HUB_OFFLINE": "0", "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    with Trainer(root, launcher=False, variables=variables) as trainer:
        return next(trainer.train(config)).loss, trainer.log.decisions()


@pytest.mark.hub
def test_the_first_loss_is_stocks(tmp_path):
    corpus.prepare(tmp_path)
    config = load_config(CONFIG)
    config["trainer"] |= {"mp": "f32", "train_batch_size": 1}
    ours, (decision,) = first_loss(tmp_path, config)
    del config["attention_backend"]
    stock, no_decisions = first_loss(tmp_path, config, LEVATTN_DISABLE="1")
    print(f"first loss: {ours} with levattn, {stock} in stock Levanter")

    assert "using flash for float32 q[1,1024,9,64] kv_heads=3 causal packed" in decision
    assert not no_decisions
    assert stock < 4  # weights that had not loaded would give ln(49152) = 10.8
    assert ours == pytest.approx(stock, rel=2e-5)  # they differ only in the order of their sums

"""Train a config on Python's standard library, and show levattn's decision and the loss.

python -m levattn.demo configs/demo.yaml [--attention_backend reference ...]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from levattn.demo import corpus
from levattn.demo.trainer import MAIN, Trainer, TrainingFailed, load_config

_REPORT_EVERY = 5
_INSTALLED_CONFIGS = Path(__file__).parents[1] / "configs"


def _show_training(trainer: Trainer, config: dict[str, Any]) -> None:
    losses: list[float] = []
    for step in trainer.train(config):
        if not losses:
            print(*trainer.log.decisions(), sep="\n", end="\n\n")
        losses.append(step.loss)
        if step.number % _REPORT_EVERY == 0:
            print(f"step {step.number:3}  loss {step.loss:.3f}  {step.seconds:6.2f} s", flush=True)
    if losses:
        print(f"\nIn {len(losses)} steps the loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m levattn.demo", description=__doc__)
    parser.add_argument("config", type=Path, help="a file, or the name of an installed example")
    parser.add_argument("overrides", nargs=argparse.REMAINDER, help="passed on to Levanter")
    options = parser.parse_args()
    if not options.config.is_file() and (_INSTALLED_CONFIGS / options.config).is_file():
        options.config = _INSTALLED_CONFIGS / options.config
    if not options.config.is_file():
        example = "demo.yaml" if _INSTALLED_CONFIGS.is_dir() else "configs/demo.yaml"
        parser.error(f"there is no file {options.config}. Try {example}")

    config = load_config(options.config)
    # Only a config that starts from a pretrained model may reach the hub.
    pretrained = config.get("initialize_from_hf")
    hub = {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")} if pretrained else {}

    print(f"Training {options.config} with python -m {MAIN}\n", flush=True)
    with tempfile.TemporaryDirectory(prefix="levattn-demo-") as folder:
        corpus.prepare(Path(folder))
        with Trainer(
            Path(folder), launcher=False, arguments=options.overrides, variables=hub
        ) as trainer:
            try:
                _show_training(trainer, config)
            except TrainingFailed as error:
                sys.exit(str(error))


if __name__ == "__main__":
    main()

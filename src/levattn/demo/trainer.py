"""Run Levanter's unmodified `train_lm` in a child process, offline, and read what it logs."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import draccus
import yaml

MAIN = "levanter.main.train_lm"

_RECORD_START = '{"tracker": "json_logger"'
_LINES_IN_ERROR = 40


class TrainingFailed(RuntimeError):
    """Levanter exited with an error. The message ends with its last output."""


@dataclass(frozen=True)
class Step:
    number: int
    loss: float
    seconds: float


def load_config(path: Path) -> dict[str, Any]:
    """A config file as Levanter reads it, with `!include` resolved."""
    with path.open(encoding="utf-8") as file:
        return draccus.cfgparsing.load_config(file, file=path)


def offline_environment(root: Path) -> dict[str, str]:
    """Our environment, for a child that starts in `root` and must not reach the network."""
    environment = os.environ | {
        "MARIN_PREFIX": str(root.resolve() / "runs"),  # or it asks the cloud's metadata server
        "HF_HUB_OFFLINE": "1",
        "WANDB_MODE": "disabled",
    }
    if folders := os.environ.get("PYTHONPATH"):
        absolute = (os.path.abspath(folder) for folder in folders.split(os.pathsep))
        environment["PYTHONPATH"] = os.pathsep.join(absolute)
    return environment


class Trainer:
    """One run of Levanter, started in `root`.

    The child starts at once, imports Levanter, and waits for its config on standard input before
    it touches a device. So several can pay for their imports together and then train in turn.
    """

    def __init__(self, root: Path, *, launcher: bool, arguments: Sequence[str] = ()) -> None:
        module = ["levattn.launch", MAIN] if launcher else [MAIN]
        self.log: list[str] = []
        """Every line of output so far that is not a tracker record."""
        self.summary: dict[str, Any] = {}
        self.hyperparameters: dict[str, Any] = {}
        self._child = subprocess.Popen(
            [sys.executable, "-m", *module, "--config_path", "/dev/stdin", *arguments],
            cwd=root,
            env=offline_environment(root),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._child.kill()
        self._child.__exit__(*exception)

    def train(self, config: dict[str, Any]) -> Iterator[Step]:
        """Each step as it ends. The config's tracker is replaced by the one that we can read."""
        assert self._child.stdin and self._child.stdout
        trainer = config.get("trainer", {}) | {"tracker": {"type": "json_logger"}}
        try:
            with self._child.stdin as stdin:
                yaml.safe_dump(config | {"trainer": trainer}, stdin)
        except BrokenPipeError:
            pass  # it has failed already, and its output says why

        losses: dict[int, float] = {}
        last = -1
        for record in self._records(self._child.stdout):
            number, metrics = record.get("step"), record.get("metrics", {})
            if record["event"] == "summary":
                self.summary |= metrics
            elif record["event"] == "hparams":
                self.hyperparameters |= record["hparams"]
            elif "train/loss" in metrics:
                losses[number] = metrics["train/loss"]
            elif "throughput/duration" in metrics and number > last:  # the last is logged twice
                last = number
                yield Step(number, losses[number], metrics["throughput/duration"])

        if status := self._child.wait():
            tail = "\n".join(self.log[-_LINES_IN_ERROR:])
            raise TrainingFailed(f"{MAIN} exited with status {status}:\n{tail}")

    def decisions(self) -> list[str]:
        """What levattn has logged so far, each message with its indented reasons."""
        messages: list[str] = []
        continues = False
        for line in self.log:
            if "levattn: " in line:
                messages.append(line[line.rindex("levattn: ") :])
                continues = True
            elif continues := continues and line.startswith("  "):
                messages[-1] += "\n" + line
        return messages

    def _records(self, lines: Iterator[str]) -> Iterator[Any]:
        for line in lines:
            if _RECORD_START in line:
                yield json.JSONDecoder().raw_decode(line, line.index(_RECORD_START))[0]
            else:
                self.log.append(line.rstrip())

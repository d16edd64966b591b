"""Reads the output of a Levanter run whose tracker is `json_logger`."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_RECORD_START = '{"tracker": "json_logger"'


@dataclass(frozen=True)
class Step:
    number: int
    loss: float
    seconds: float


@dataclass
class Log:
    """What has been read so far."""

    lines: list[str] = field(default_factory=list)
    """Those that are not tracker records."""
    summary: dict[str, Any] = field(default_factory=dict)
    hyperparameters: dict[str, Any] = field(default_factory=dict)
    finished: bool = False
    """Whether the tracker was closed, which is the last thing that `train_lm` does."""

    def read(self, output: Iterable[str]) -> Iterator[Step]:
        """Each step, as soon as its records have come."""
        losses: dict[int, float] = {}
        last = -1
        for record in self._records(output):
            number, metrics = record.get("step"), record.get("metrics", {})
            if record["event"] == "summary":
                self.summary |= metrics
            elif record["event"] == "hparams":
                self.hyperparameters |= record["hparams"]
            elif record["event"] == "finish":
                self.finished = True
            elif "train/loss" in metrics:
                losses[number] = metrics["train/loss"]
            elif "throughput/duration" in metrics and number > last:  # the last is logged twice
                last = number
                yield Step(number, losses[number], metrics["throughput/duration"])

    def decisions(self) -> list[str]:
        """levattn's messages, each with its indented reasons."""
        messages: list[str] = []
        continues = False
        for line in self.lines:
            if "levattn: " in line:
                messages.append(line[line.rindex("levattn: ") :])
                continues = True
            elif continues := continues and line.startswith("  "):
                messages[-1] += "\n" + line
        return messages

    def crashed_on_exit(self) -> bool:
        """Whether the only fault is a crash after the program's end, when no Python code is left.

        Levanter never stops its data loader's thread. After a short run that thread is still
        prefetching, and can abort the interpreter as it shuts down, with or without levattn.
        Python then prints empty stacks, or none at all.
        """
        before, crashed, stacks = "\n".join(self.lines).partition("Fatal Python error")
        raised = "Traceback (most recent call last)" in before
        return self.finished and bool(crashed) and not raised and 'File "' not in stacks

    def _records(self, output: Iterable[str]) -> Iterator[Any]:
        for line in output:
            if _RECORD_START in line:
                yield json.JSONDecoder().raw_decode(line, line.index(_RECORD_START))[0]
            else:
                self.lines.append(line.rstrip())

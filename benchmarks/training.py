"""Time real Levanter training under several attention backends, and compare the loss curves.

    python benchmarks/training.py
    python benchmarks/training.py --config configs/demo.yaml stock:10 reference:10

Each variant is a run of `levanter.main.train_lm` in its own process, with the same seed, data and
schedule. levattn need not be installed: PYTHONPATH=src will do.
"""

import argparse
import copy
import json
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tabulate import tabulate

from levattn.backends import checkpoint_names
from levattn.demo import corpus
from levattn.demo.trainer import Trainer, TrainingFailed, load_config
from levattn.machines import nvidia

DEFAULT_CONFIG = Path(__file__).resolve().parents[1] / "configs" / "llama_900m.yaml"
DEFAULT_VARIANTS = ["stock:8", "flash:50", "flash+saved:8", "reference:50"]
BACKENDS = ["stock", "auto", "flash", "cudnn", "reference", "levanter"]
OPTIONS = ["saved", "deterministic", "imprecise", "fp8", "f32", "reseeded"]
WARM_UP_STEPS = 2  # the first compiles, and the second may still be loading kernels
REPORT_EVERY = 10


@dataclass(frozen=True)
class Variant:
    backend: str
    options: tuple[str, ...]
    steps: int

    @property
    def name(self) -> str:
        return "+".join([self.backend, *self.options])


@dataclass
class Result:
    name: str
    losses: list[float] = field(default_factory=list)
    step_seconds: list[float] = field(default_factory=list)
    wall_seconds: float = 0.0
    decisions: list[str] = field(default_factory=list)
    error: str | None = None
    median_seconds: float | None = None
    speed_up: float | None = None
    max_loss_difference: float | None = None
    mean_loss_difference: float | None = None


def parse_variant(text: str) -> Variant:
    name, _, steps = text.partition(":")
    backend, *options = name.split("+")
    if backend not in BACKENDS:
        raise argparse.ArgumentTypeError(f"{backend!r} is not one of {', '.join(BACKENDS)}")
    for option in options:
        if option not in OPTIONS:
            raise argparse.ArgumentTypeError(f"{option!r} is not one of {', '.join(OPTIONS)}")
    if not steps.isdecimal() or int(steps) <= WARM_UP_STEPS:
        raise argparse.ArgumentTypeError(
            f"{text!r} needs a count of more than {WARM_UP_STEPS} steps, as in {name}:10"
        )
    return Variant(backend, tuple(options), int(steps))


def configure(base: dict[str, Any], variant: Variant, schedule_steps: int) -> dict[str, Any]:
    config = copy.deepcopy(base)
    for key in ("attention_backend", "attention_deterministic", "attention_precise_gradients"):
        config.pop(key, None)
    if variant.backend != "stock":
        config["attention_backend"] = variant.backend
    if "deterministic" in variant.options:
        config["attention_deterministic"] = True
    if "imprecise" in variant.options:
        config["attention_precise_gradients"] = False
    if "reseeded" in variant.options:
        config["trainer"]["seed"] = config["trainer"].get("seed", 0) + 1
    if "saved" in variant.options:
        names = [checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP]
        config["model"]["gradient_checkpointing"] = {"save_block_internals": names}
    if "fp8" in variant.options:
        config["trainer"]["quantization"] = {"fp8": True}
    if "f32" in variant.options:
        config["trainer"]["mp"] = "f32"
    config["trainer"] |= {
        # We stop every run before its end, where Levanter always writes a checkpoint.
        "num_train_steps": schedule_steps + 1,
        # Shared, so that the matrix products are tuned once and are the same in every variant.
        "jax_compilation_cache_dir": "runs/compiled",
    }
    return config


def measure(trainer: Trainer, config: dict[str, Any], variant: Variant) -> Result:
    result = Result(variant.name)
    start = time.perf_counter()
    try:
        for step in trainer.train(config):
            result.losses.append(step.loss)
            result.step_seconds.append(step.seconds)
            if step.number == 0:
                report(*trainer.log.decisions())
            if step.number % REPORT_EVERY == 0:
                report(
                    f"{variant.name} after {time.perf_counter() - start:.0f} s: "
                    f"step {step.number} took {step.seconds:.3f} s, loss {step.loss:.4f}"
                )
            if len(result.losses) == variant.steps:
                break
    except TrainingFailed as error:
        result.error = str(error)
    except TimeoutError:
        result.error = "out of time. Its last output:\n" + "\n".join(trainer.log.lines[-3:])
    if timed := result.step_seconds[WARM_UP_STEPS:]:
        result.median_seconds = statistics.median(timed)
    result.wall_seconds = time.perf_counter() - start
    result.decisions = trainer.log.decisions()
    return result


def run(config: Path, variants: list[Variant], root: Path) -> Iterator[Result]:
    """The variants' results, up to the first that fails."""
    # Levanter would time a sweep of cross-entropy block sizes at the start of every GPU run.
    os.environ.setdefault("LEVANTER_PALLAS_CE_AUTOTUNE_ON_MISS", "0")
    with ExitStack() as stack:
        trainers = [stack.enter_context(Trainer(root, launcher=True)) for _ in variants]
        corpus.prepare(root)
        base = load_config(config)
        schedule_steps = max(base["trainer"]["num_train_steps"], *(v.steps for v in variants))
        for variant, trainer in zip(variants, trainers, strict=True):
            with trainer:  # leaving ends the process, which frees the GPU for the next
                result = measure(trainer, configure(base, variant, schedule_steps), variant)
            outcome = result.error or f"{result.median_seconds:.4f} s a step"
            report(f"{result.name} ended after {result.wall_seconds:.0f} s: {outcome}")
            yield result
            if result.error:
                return


def report(*lines: str) -> None:
    for line in lines:
        print(line, file=sys.stderr, flush=True)


def time_out(*_: object) -> None:
    raise TimeoutError


def compare(results: list[Result]) -> str | None:
    """Fill in the speed-ups and loss differences. Returns the variant that losses are held to."""
    finished = {result.name: result for result in results if result.median_seconds}
    if not finished:
        return None
    yardstick = finished.get("reference") or finished.get("stock") or next(iter(finished.values()))
    for result in finished.values():
        result.max_loss_difference = result.mean_loss_difference = None
        if "stock" in finished:
            result.speed_up = finished["stock"].median_seconds / result.median_seconds
        if result is not yardstick:
            gaps = [abs(a - b) for a, b in zip(result.losses, yardstick.losses, strict=False)]
            result.max_loss_difference = max(gaps)
            result.mean_loss_difference = statistics.mean(gaps)
    return yardstick.name


def card_name() -> str:
    """Asks the driver, since asking JAX would hold GPU memory that the children need."""
    driver = None if os.environ.get("JAX_PLATFORMS") == "cpu" else nvidia.driver()
    return ", ".join(driver.gpus) if driver else f"{os.cpu_count()} CPU cores"


def table(results: list[Result], yardstick: str | None) -> str:
    rows = [
        [
            *(r.name, len(r.losses), r.median_seconds, r.speed_up, r.losses[0], r.losses[-1]),
            *(r.max_loss_difference, r.mean_loss_difference),
        ]
        for r in results
        if r.median_seconds
    ]
    headers = ["variant", "steps", "step (s)", "x stock", "first loss", "last loss"]
    headers += [f"max gap to {yardstick}", "mean gap"]
    formats = ("", "", ".4f", ".2f", ".4f", ".4f", ".1e", ".1e")
    return tabulate(rows, headers, "plain", formats, missingval="-")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "variants",
        nargs="*",
        type=parse_variant,
        metavar="BACKEND[+OPTION]:STEPS",
        help=f"backends: {', '.join(BACKENDS)}. Options: {', '.join(OPTIONS)}. "
        f"Default: {' '.join(DEFAULT_VARIANTS)}",
    )
    parser.add_argument("--config", type=Path, default=DEFAULT_CONFIG)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every step to FILE")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep data and compiled steps here, for reuse"
    )
    parser.add_argument(
        "--seconds", type=int, default=0, help="stop after this long, and report the steps so far"
    )
    options = parser.parse_args()
    if not options.config.is_file():
        parser.error(f"there is no file {options.config}")
    variants = options.variants or [parse_variant(text) for text in DEFAULT_VARIANTS]

    signal.signal(signal.SIGALRM, time_out)
    signal.alarm(max(options.seconds, 0))
    results, yardstick, card = [], None, card_name()
    with tempfile.TemporaryDirectory(prefix="levattn-training-") as scratch:
        root = options.keep or Path(scratch)
        root.mkdir(parents=True, exist_ok=True)
        with suppress(TimeoutError):  # between two variants
            for result in run(options.config, variants, root):
                results.append(result)
                yardstick = compare(results)
                if options.json:  # each time, in case a job's time limit kills us
                    record = {"config": options.config.name, "card": card, "yardstick": yardstick}
                    record["variants"] = [asdict(each) for each in results]
                    options.json.write_text(json.dumps(record))
        signal.alarm(0)

    if yardstick:
        print(f"\n{options.config.name} on {card}\n{table(results, yardstick)}")
    sys.exit(len(results) < len(variants) or any(result.error for result in results))


if __name__ == "__main__":
    main()

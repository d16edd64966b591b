"""The `levattn` command. JAX loads only once a subcommand needs it: `doctor` must outlive it."""

import argparse
import importlib
import sys
from collections.abc import Sequence

OUR_BACKENDS = ("flash", "cudnn", "reference")
MAINS = (
    *("train_lm", "train_dpo", "train_asr", "lora_lm", "lora_dpo"),
    *("eval_lm", "viz_logprobs", "sample_lm"),
)

_OVERRIDES = "Any other option overrides the config, as in Levanter: --model.num_heads 16."


class UsageError(Exception):
    """Something that the user can mend. It is printed without a traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, overrides = parser.parse_known_args(argv)
    if overrides and getattr(options, "config", None) is None:
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    options.overrides = overrides
    try:
        return importlib.import_module(f"{__name__}.{options.command}").run(options)
    except UsageError as error:
        print(f"levattn {options.command}: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="levattn", description="Fused attention for Levanter.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        # An abbreviation could swallow an override.
        sub = commands.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print JSON")
        return sub

    doctor = command("doctor", "Check this machine and install, and say how to mend them.")
    doctor.add_argument(
        "--require",
        action="append",
        default=[],
        type=_name,
        choices=OUR_BACKENDS,
        help="exit with status 1 unless this backend works; may be repeated",
    )

    explain = command(
        "explain",
        "Print the backend that each attention call of a config gets, without running it.",
        f"{_OVERRIDES} The exit status is 1 if the run would stop for want of a backend.",
    )
    explain.add_argument("config", metavar="CONFIG.yaml")
    explain.add_argument(
        "--device",
        type=_name,
        help="answer for this hardware: v100, t4, a100, l4, l40s, rtx4090, h100, h200, gh200, "
        "b200, gb200, rtx5090, tpu or cpu",
    )
    _add_run_options(explain)

    check = command(
        "check",
        "Test every usable kernel on this card against dense attention, on all features.",
        f"{_OVERRIDES} The exit status is 1 if one fails or gives a wrong result.",
    )
    check.add_argument("config", metavar="CONFIG.yaml", nargs="?", help="test its calls too")
    _add_run_options(check)

    bench = command(
        "bench",
        "Time attention on every usable backend and stock Levanter.",
        f"{_OVERRIDES} The exit status is 1 if one of our backends gives a wrong result.",
    )
    bench.add_argument(
        "config", metavar="CONFIG.yaml", nargs="?", help="default: one layer of a Llama"
    )
    bench.add_argument(
        "--only",
        action="append",
        type=_name,
        choices=(*OUR_BACKENDS, "levanter"),
        help="time only this one; may be repeated",
    )
    bench.add_argument(
        "--document-length",
        type=_positive,
        default=700,
        metavar="TOKENS",
        help="the median length of a document, or of a sampled sequence (default: %(default)s)",
    )
    _add_run_options(bench)

    mesh = command(
        "mesh",
        "Check each way to split a call over the devices against one device, and time it.",
        "The exit status is 1 if any result differs.",
    )
    mesh.add_argument(
        "--length", type=_positive, metavar="TOKENS", help="of a row (default: 4096 for each GPU)"
    )
    mesh.add_argument("--backend", type=_name, choices=("auto", *OUR_BACKENDS), default="auto")
    ranks = mesh.add_argument_group("with several processes, start it on each")
    ranks.add_argument("--distributed", action="store_true", help="find them as JAX does, in Slurm")
    ranks.add_argument("--coordinator", metavar="HOST:PORT", help="or meet here, at rank 0")
    ranks.add_argument("--processes", type=_positive, metavar="N")
    ranks.add_argument("--rank", type=int, metavar="R")
    return parser


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--devices",
        type=_positive,
        metavar="N",
        help="how many devices the run has, which sets each one's share "
        "(default: those here, or the fewest that the config's mesh allows)",
    )
    parser.add_argument(
        "--main",
        choices=MAINS,
        help="the Levanter program that the config is for (default: train_lm)",
    )


def _name(text: str) -> str:
    return text.strip().lower()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, got {text!r}")
    return int(text)

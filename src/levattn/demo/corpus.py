"""Write the text and the byte tokenizer that the example configs train on.

python -m levattn.demo.corpus
"""

import json
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path("runs/stdlib")
"""Where the example configs look, relative to the folder that Levanter runs in."""

_SIZE = 2_000_000  # bytes of text: a little more than 50 steps of the largest example config take
_END_OF_TEXT = "<|endoftext|>"
_BEFORE_DEFINITION = re.compile(r"(?<=\n\n)(?=(?:class|def) )")


def documents() -> Iterator[str]:
    """The top-level modules, cut before each class and function: short and long texts mixed."""
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield from _BEFORE_DEFINITION.split(module.read_text("utf-8", errors="replace"))


def _write_text(path: Path) -> None:
    written = 0
    with path.open("w", encoding="utf-8") as file:
        for document in documents():
            file.write(json.dumps({"text": document}) + "\n")
            written += len(document)
            if written >= _SIZE:
                break


def _write_tokenizer(folder: Path) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    # Levanter finds the documents in a row by `eos_token`. Without it there are no segment ids.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END_OF_TEXT}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def prepare(root: Path) -> Path:
    """Write the corpus for runs that start in `root`, and return its folder."""
    folder = root / FOLDER
    (folder / "tokenizer").mkdir(parents=True, exist_ok=True)
    _write_tokenizer(folder / "tokenizer")
    _write_text(folder / "train.jsonl")
    return folder


if __name__ == "__main__":
    print(f"Wrote {prepare(Path())}")

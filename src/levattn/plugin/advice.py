"""Tells of the largest gain that is left on long rows: not running attention's forward twice."""

from typing import Any

from levattn import request, settings
from levattn.backends import checkpoint_names

_LONG_ROW = 16384
"""From here on, attention over one document is a large part of a step."""
_NAMES = [checkpoint_names.OUTPUT, checkpoint_names.LOG_SUM_EXP]


def on_saving(config: Any, model: Any) -> str | None:
    """For a program's config and its model's, if it trains on long rows and recomputes."""
    policy = getattr(model, "gradient_checkpointing", False)
    needed = ("max_Pos", "num_layers", "num_heads", "hidden_dim")
    if not (hasattr(config, "optimizer") and all(hasattr(model, name) for name in needed)):
        return None
    length = getattr(config, "train_seq_len", None) or model.max_Pos.size
    is_stock = settings.current().request == request.parse("levanter")  # it names no result
    if length < _LONG_ROW or is_stock or not _recomputes(policy):
        return None
    size = getattr(model, "head_dim", None) or model.hidden_dim // model.num_heads
    width = config.trainer.mp.compute_dtype.dtype.itemsize
    remainder = 2 if width == 2 and settings.current().precise_gradients is not False else 0
    gibibytes = (
        model.num_layers * length * model.num_heads * (size * (width + remainder) + 8) / 2**30
    )
    return (
        f"backward runs attention's forward pass again, on rows of {length} tokens. If their "
        f"documents are long too, saving its result is faster. That takes {gibibytes:.2g} GiB for "
        "each row of a microbatch, shared among the devices that split the row. Add:\n"
        f"  model:\n    gradient_checkpointing:\n      save_block_internals: [{', '.join(_NAMES)}]"
    )


def _recomputes(policy: Any) -> bool:
    if isinstance(policy, bool | str):
        return policy not in (False, "save_all")
    saved, offloaded = (getattr(policy, f"{x}_block_internals", None) for x in ("save", "offload"))
    if saved is True or getattr(policy, "disable", False):
        return False
    return not {*(saved or ()), *(offloaded or ())} >= set(_NAMES)

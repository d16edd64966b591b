"""What the user asked for: which backends, and in which order."""

import difflib
import enum
from collections.abc import Sequence
from dataclasses import dataclass


class AttentionBackend(enum.StrEnum):
    AUTO = "auto"
    """The best backend that can serve the call."""
    FLASH = "flash"
    """levattn's compiled kernel."""
    CUDNN = "cudnn"
    """NVIDIA's fused attention, through JAX."""
    REFERENCE = "reference"
    """Blockwise attention in plain JAX: every feature, on any device."""
    LEVANTER = "levanter"
    """Levanter's own dispatch, untouched."""

    def __eq__(self, other: object) -> bool:
        # Levanter compares a model's `attn_backend` with each of its own, and runs its loop if none
        # is equal. This is the one sign of that mistake, in a process that has enabled nothing.
        if isinstance(other, enum.Enum) and type(other).__module__ == "levanter.layers.attention":
            raise TypeError(
                f"attn_backend takes Levanter's own backends, got levattn's {self.value!r}. "
                f'Fix: leave it unset, and use levattn.configure(config, "{self.value}")'
            )
        return str.__eq__(self, other)

    __hash__ = str.__hash__


class ContextStrategy(enum.StrEnum):
    """How the devices that split a row's length work together. docs/scaling.md compares them."""

    AUTO = "auto"
    HEADS = "heads"
    GATHER = "gather"
    HALO = "halo"

    @staticmethod
    def parse(name: object) -> "ContextStrategy":
        if (cleaned := str(name).strip().lower()) not in ContextStrategy:
            valid = ", ".join(ContextStrategy)
            raise ValueError(f"Unknown context strategy {name!r}. Valid names: {valid}.")
        return ContextStrategy(cleaned)


@dataclass(frozen=True)
class Request:
    """The backends to try, best first."""

    backends: tuple[AttentionBackend, ...]

    def __str__(self) -> str:
        names = ", ".join(self.backends)
        return names if len(self.backends) == 1 else f"[{names}]"


AUTO = Request((AttentionBackend.AUTO,))

RequestLike = Request | str | Sequence[str]

_VALID = ", ".join(AttentionBackend)


def parse(value: RequestLike) -> Request:
    """Reads a name, a list of names or "flash,cudnn". Case and stray spaces do not matter."""
    if isinstance(value, Request):
        return value
    if isinstance(value, str):
        listed = value.strip().removeprefix("[").removesuffix("]")
        names: Sequence[object] = [name for name in listed.split(",") if name.strip()]
    elif isinstance(value, Sequence):
        names = value
    else:
        names = [value]
    if not names:
        raise ValueError(f"The attention backend is empty ({value!r}). Name one of: {_VALID}.")
    return Request(tuple(dict.fromkeys(_parse_name(name) for name in names)))


def _parse_name(name: object) -> AttentionBackend:
    if not isinstance(name, str):
        raise ValueError(f"An attention backend is a name, got {name!r}. Valid names: {_VALID}.")
    cleaned = name.strip().lower()
    if cleaned in AttentionBackend:
        return AttentionBackend(cleaned)
    close = difflib.get_close_matches(cleaned, [backend.value for backend in AttentionBackend], 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"Unknown attention backend {name.strip()!r}.{hint} Valid names: {_VALID}.")

"""Timings on disk, a small file each. A cache that cannot be read or written only costs time."""

import contextlib
import hashlib
import json
import math
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from levattn.selection.decision import Times

VARIABLE = "LEVATTN_CACHE_DIR"


def read(key: str, names: Sequence[str]) -> Times:
    """Empty unless it holds a time for each of the names."""
    with contextlib.suppress(OSError, RuntimeError, ValueError, LookupError, TypeError):
        stored = json.loads(_path(key).read_bytes())
        if all(0 < stored[name] < math.inf for name in names):
            return tuple((name, float(stored[name])) for name in names)
    return ()


def write(key: str, times: Times) -> None:
    """By a rename, since the ranks of a node share the folder."""
    with contextlib.suppress(OSError, RuntimeError):  # the latter if there is no home folder
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(uuid.uuid4().hex)
        draft.write_text(json.dumps(dict(times)))
        draft.replace(path)


def _path(key: str) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "levattn")
    folder = Path(os.environ.get(VARIABLE) or usual).expanduser()
    return folder / "timings" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"

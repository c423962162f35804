"""The folder in which warpgemm keeps what it has measured or compiled on this machine."""

import os
import uuid
from pathlib import Path


def folder() -> Path:
    """`WARPGEMM_CACHE`, or else `warpgemm` in the user's cache. It need not exist."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("WARPGEMM_CACHE") or f"{shared}/warpgemm"))


def store(path: Path, contents: bytes) -> None:
    """Another process sees the old file or the new one, and never a part of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(contents)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)

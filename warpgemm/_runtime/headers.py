"""Where the C++ library is."""

from pathlib import Path


def include_dir() -> str:
    """The folder to pass to nvcc's `-I`, so that `#include "warpgemm/..."` finds the header-only library."""
    package = Path(__file__).resolve().parents[1]
    installed = package / "include"
    return str(installed if installed.is_dir() else package.parent / "csrc" / "include")

"""The oldest tools that can build warpgemm.

An isolated build installs what pyproject.toml requires. With --no-build-isolation nothing checks those versions, so
setup.py does, before it imports any of the packages.
"""

import re
import sys
from importlib import metadata

OLDEST_PACKAGES = {"setuptools": (77,), "torch": (2, 11)}
OLDEST_NVCC = (12, 4)


def numbers(version: str) -> tuple[int, ...]:
    """The major and minor numbers of a version such as "2.11.0+cu130"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def text(version: tuple[int, ...]) -> str:
    """As people write it."""
    return ".".join(map(str, version))


def check_packages() -> None:
    """Stops with advice if a package is missing or too old."""
    for name, oldest in OLDEST_PACKAGES.items():
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            found = None
        if found is None or numbers(found) < oldest:
            sys.exit(
                f"warpgemm needs {name} {text(oldest)} or later to build, but this environment has {found or 'none'}. "
                f"Install it first: pip install '{name}>={text(oldest)}'"
            )

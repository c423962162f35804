"""Keeps the names that pickles hold independent of the files in which things are defined."""

import sys
from typing import Any

from warpgemm import _convert, _packed
from warpgemm._convert.conversion import convert, revert
from warpgemm._packed.weight import PackedWeight

# Earlier releases pickled the public functions under these private modules.
_FORMER_MODULES = ("_blocks", "_functional", "_headers", "_modes", "_report", "_scaled", "_sparse")


def fix_names(package: str, public: list[Any]) -> None:
    """New pickles then say `warpgemm.linear`, and old ones still find `warpgemm._functional.linear`."""
    for value in public:
        value.__module__ = package
    sys.modules.update({f"{package}.{name}": sys.modules[package] for name in _FORMER_MODULES})
    vars(_convert).update(convert=convert, revert=revert)
    vars(_packed).update(PackedWeight=PackedWeight)
    PackedWeight.__module__ = _packed.__name__

"""Makes transformers know our quantizer, without importing transformers: it is optional, and takes seconds to load."""

import contextlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY = "transformers.quantizers.auto"


def _register() -> None:
    with contextlib.suppress(ImportError):  # an old transformers must still import
        importlib.import_module("warpgemm._checkpoints.quantizer")


class _Finder:
    """Lets Python find the registry as usual, and registers once that has run."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register()

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]


def register_with_transformers() -> None:
    """Now, or when it is imported."""
    if _REGISTRY in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())

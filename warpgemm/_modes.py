"""Modes that change which kernels run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from warpgemm._native import Arch, set_arch

# The library holds the same value, for ops that are called directly. The functions pass this copy as an argument, so
# torch.compile guards on it, and its caches see it in the graph.
arch: int | None = None


def _set(value: int | None) -> None:
    global arch
    arch = value
    if not torch.compiler.is_compiling():
        set_arch(value)


@contextmanager
def use_arch(architecture: Arch) -> Iterator[None]:
    """Runs only the kernels that `architecture` has, within its shared memory, on every thread of the process.

    A backward pass, and a captured CUDA graph, keep the architecture that their forward pass ran under. A call on a
    GPU that no such kernel can serve raises, and names those that can. The CPU ignores it.
    """
    if not isinstance(architecture, Arch):
        raise TypeError(f"warpgemm.use_arch: architecture must be an Arch, such as Arch.Sm80, not {architecture!r}")
    previous = arch
    _set(int(architecture))
    try:
        yield
    finally:
        _set(previous)

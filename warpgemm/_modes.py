"""Modes that change which kernels run. Each holds for every thread of the process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from warpgemm._native import Arch, set_modes

# The modes that are on, as keywords of the ops. The library holds them too, for ops that are called directly. The
# functions pass this copy, so that torch.compile guards on it, and its caches see it in the graph.
keywords: dict[str, int] = {}


def _set(modes: dict[str, int]) -> None:
    global keywords
    keywords = modes
    if not torch.compiler.is_compiling():
        set_modes(modes.get("arch"), "batch_invariant" in modes)


@contextmanager
def _mode(name: str, value: int) -> Iterator[None]:
    previous = keywords.get(name)
    _set({**keywords, name: value})
    try:
        yield
    finally:
        others = {key: kept for key, kept in keywords.items() if key != name}
        _set(others if previous is None else {**others, name: previous})


@contextmanager
def use_arch(architecture: Arch) -> Iterator[None]:
    """Runs only the kernels that `architecture` has, within its shared memory.

    A backward pass, and a captured CUDA graph, keep the architecture that their forward pass ran under. A call on a
    GPU that no such kernel can serve raises, and names those that can. The CPU ignores it.
    """
    if not isinstance(architecture, Arch):
        raise TypeError(f"warpgemm.use_arch: architecture must be an Arch, such as Arch.Sm80, not {architecture!r}")
    with _mode("arch", int(architecture)):
        yield


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row the same bits whatever the size of its batch, its place in it, and how it lies in memory.

    A backward pass, a recomputed checkpoint and a captured CUDA graph keep the mode of their forward pass. A call that
    cannot keep the promise raises. The CPU keeps it by computing one row at a time, slowly.
    """
    with _mode("batch_invariant", True):
        yield


@contextmanager
def leave_sms_free(count: int) -> Iterator[None]:
    """Plans products for `count` SMs fewer, so that they do not wait for those that communication kernels hold.

    This sets PyTorch's own carve-out, which cuBLAS obeys too. It applies to kernels launched inside the block, so a
    backward pass belongs there as well. At least one SM is always used.
    """
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"warpgemm.leave_sms_free: count must be an int, not {count!r}")
    if not 0 <= count < 2**31:
        raise ValueError(f"warpgemm.leave_sms_free: count must be a number of SMs, from 0, not {count}")
    previous = torch._C._get_sm_carveout_experimental()
    torch._C._set_sm_carveout_experimental(count or None)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(previous)

"""Modes that change which kernels run. Each holds for every thread of the process."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch._C import _get_sm_carveout_experimental, _set_sm_carveout_experimental

from warpgemm._runtime.native import Arch, set_modes

ATEN_PRODUCTS = 0  # as the ops' `arch`

# The modes that are on, as keywords of the ops. The library holds them too, for ops that are called directly. The
# functions pass this copy, so that torch.compile guards on it, and its caches see it in the graph.
keywords: dict[str, int] = {}

# The open `with` blocks, each as its mode and value, oldest first. Those of different threads need not end in order: a
# mode is on while any asks for it, with the value of the latest.
_blocks: dict[object, tuple[str, int]] = {}
_lock = threading.Lock()
_outer_carve_out: int | None = None

# The global forward hooks and pre-hooks that are ours: one of each while `batch_invariant` is on.
own_hooks = 0
_watching = ExitStack()


def is_batch_invariant() -> bool:
    """Whether that mode is on."""
    return "batch_invariant" in keywords


def _watch_modules(is_on: bool) -> None:
    global own_hooks
    from warpgemm._convert import invariance  # which needs the layers, as they need this module

    if is_on and not own_hooks:
        _watching.enter_context(invariance.watching())
    elif not is_on:
        _watching.close()
    own_hooks = int(is_on)


def _change(key: object, block: tuple[str, int] | None) -> None:
    """Opens or closes a block. It does not name `torch`, so Dynamo does not try to compile it."""
    global keywords, _outer_carve_out
    with _lock:
        had_carve_out = any(name == "carve_out" for name, _ in _blocks.values())
        if block is None:
            del _blocks[key]
        else:
            _blocks[key] = block
        modes = dict(_blocks.values())
        if "carve_out" in modes:
            _outer_carve_out = _outer_carve_out if had_carve_out else _get_sm_carveout_experimental()
            _set_sm_carveout_experimental(modes.pop("carve_out") or None)
        elif had_carve_out:
            _set_sm_carveout_experimental(_outer_carve_out)
        keywords = modes
        _watch_modules("batch_invariant" in modes)
        set_modes(modes.get("arch"), "batch_invariant" in modes)


@contextmanager
def _mode(name: str, value: int) -> Iterator[None]:
    global keywords
    if torch.compiler.is_dynamo_compiling():  # the mode goes into the graph, as the ops' keyword
        previous, keywords = keywords, {**keywords, name: value}
        try:
            yield
        finally:
            keywords = previous
    else:
        _change(key := object(), (name, value))
        try:
            yield
        finally:
            _change(key, None)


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
def use_aten_products() -> Iterator[None]:
    """Leaves every matrix product to PyTorch, in the tensors' own dtype, and runs only our passes around them.

    That is the default on a GPU on which our products have not been measured. As with `use_arch`, a backward pass and
    a captured CUDA graph keep the mode, and of the two, the innermost holds. An `op_class` overrides it.
    """
    with _mode("arch", ATEN_PRODUCTS):
        yield


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row the same bits whatever the size of its batch, its place in it, and how it lies in memory.

    A backward pass, a recomputed checkpoint and a captured CUDA graph keep the mode of their forward pass. A call that
    cannot keep the promise raises, as does a converted model that would multiply with PyTorch's kernels. The CPU
    keeps it by computing one row at a time, slowly.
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
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break("warpgemm.leave_sms_free cannot be part of a graph: put it around the compiled call")
    with _mode("carve_out", count):
        yield

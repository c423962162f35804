"""Guard bands around every GPU tensor of a process, outputs and scratch too: see native/guarded_allocator.cu."""

import ctypes
from pathlib import Path
from types import SimpleNamespace

import torch

from support.devices import prefer_our_products

LIBRARY = str(Path(__file__).parents[2] / "build" / "tests" / "guarded_allocator")


def install():
    allocator = torch.cuda.memory.CUDAPluggableAllocator(LIBRARY, "guarded_allocate", "guarded_free")
    torch.cuda.memory.change_current_allocator(allocator)
    prefer_our_products()


def take_damage():
    """The bytes found changed around the tensors that were freed since the last call."""
    return ctypes.CDLL(LIBRARY).take_damage()


def damage_from_a_write(size, offset):
    """Of one byte, `offset` from the start of a tensor of `size` bytes."""
    take_damage()
    tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
    byte = {"shape": (1,), "typestr": "|u1", "data": (tensor.data_ptr() + offset, False), "version": 2}
    torch.as_tensor(SimpleNamespace(__cuda_array_interface__=byte), device="cuda").zero_()
    del tensor
    return take_damage()

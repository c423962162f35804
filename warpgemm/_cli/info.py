"""`python -m warpgemm info`: what a bug report needs."""

import platform
from collections import defaultdict
from typing import Any

import torch

import warpgemm as wg
from warpgemm import _C
from warpgemm._runtime.native import BUILT_FOR


def kernel_lines(capability: int, shared_bytes: int) -> list[str]:
    """For each instruction and kind of product that such a GPU can run: how many kernels, and for which dtypes."""
    dtypes = defaultdict(list)
    for kernel in _C._kernels():
        if kernel.runs_on(capability, shared_bytes):
            dtypes[kernel.instruction, kernel.epilogue if kernel.packing == "dense" else kernel.packing].append(
                kernel.dtype
            )
    lines = [
        f"{len(names):>5}  {instruction:<9}{kind}: {', '.join(sorted(set(names)))}"
        for (instruction, kind), names in dtypes.items()
    ]
    return lines or ["  none: this build does not cover it"]


def info() -> str:
    """Versions, the built architectures, and each GPU with its kernels."""
    targets = [f"{'compute' if is_ptx else 'sm'}_{capability}" for capability, is_ptx in _C._build_targets()]
    lines = [
        f"warpgemm {wg.__version__}",
        f"torch {torch.__version__}, built for {BUILT_FOR or 'an unknown one'}; CUDA {torch.version.cuda}",
        f"Python {platform.python_version()} on {platform.platform()}",
        f"architectures: {', '.join(targets)}",
    ]
    if not torch.cuda.is_available():
        return "\n".join([*lines, "no GPU: ATen runs every product"])
    for index in range(torch.cuda.device_count()):
        gpu: Any = torch.cuda.get_device_properties(index)
        lines.append(f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs; kernels:")
        lines += kernel_lines(10 * gpu.major + gpu.minor, gpu.shared_memory_per_block_optin)
    return "\n".join(lines)

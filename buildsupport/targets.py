"""Which GPU architectures to compile for, from TORCH_CUDA_ARCH_LIST or the GPUs present."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

DEFAULT_LIST = "9.0"

# The names that PyTorch accepts in the list, with the capabilities of theirs that CUDA 13 compiles.
NAMES = {
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


@dataclass(frozen=True)
class Targets:
    """Compute capabilities, as 10 * major + minor."""

    machine_code: tuple[int, ...]
    ptx: tuple[int, ...]

    def nvcc_flags(self) -> list[str]:
        """wgmma exists only in sm_90a, which has no PTX that later GPUs could run."""
        names = ["90a" if capability == 90 else str(capability) for capability in self.machine_code]
        return [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names] + [
            f"-gencode=arch=compute_{capability},code=compute_{capability}" for capability in self.ptx
        ]

    def host_flags(self) -> list[str]:
        """Tells the planner what was compiled."""
        return [
            "-DWARPGEMM_MACHINE_CODE=" + ",".join(map(str, self.machine_code)),
            "-DWARPGEMM_PTX=" + ",".join(map(str, self.ptx)),
        ]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s;,\"']+", text.lower())


def choose(arch_list: str, present: Iterable[tuple[int, int]] = ()) -> Targets:
    """The list if it names anything, else the capabilities of the GPUs present, else the default."""
    words = _words(arch_list) or [f"{major}.{minor}" for major, minor in present] or _words(DEFAULT_LIST)
    machine_code, ptx = set(), set()
    for word in (part for name in words for part in _words(NAMES.get(name, name))):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+ptx)?", word)
        if not match:
            raise ValueError(f"TORCH_CUDA_ARCH_LIST holds {word!r}; write compute capabilities, such as '8.0 9.0+PTX'")
        capability = 10 * int(match[1]) + int(match[2])
        machine_code.add(capability)
        if match[3]:
            ptx.add(capability)
    return Targets(tuple(sorted(machine_code)), tuple(sorted(ptx)))

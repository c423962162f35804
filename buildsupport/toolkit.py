"""Finds a CUDA toolkit that matches torch.

Run as a module, it prints the toolkit's folder. With --install, it first installs NVIDIA's wheels if there is none.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from buildsupport import versions

COMPILER_WHEELS = Path(__file__).parents[1] / "requirements" / "nvcc.txt"


def cuda_major() -> str:
    """The major version of the CUDA that torch was built with."""
    if torch.version.cuda is None:
        sys.exit(f"warpgemm needs a CUDA build of torch, but torch {torch.__version__} is not one")
    return torch.version.cuda.split(".")[0]


def _candidates() -> Iterator[Path]:
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name))
    if nvcc := shutil.which("nvcc"):
        yield Path(nvcc).resolve().parents[1]
    yield Path("/usr/local/cuda")
    yield Path(sysconfig.get_path("purelib")) / "nvidia" / f"cu{cuda_major()}"


def nvcc_version(home: Path) -> tuple[int, ...]:
    """The major and minor numbers of the toolkit's nvcc; empty if it has none."""
    try:
        banner = subprocess.run([home / "bin" / "nvcc", "--version"], capture_output=True, text=True, check=False)
    except OSError:
        return ()
    return versions.numbers(banner.stdout.partition("release ")[2])


def compression_flags(home: Path) -> list[str]:
    """The flags that make nvcc compress the machine code. The better of the two came with nvcc 12.8."""
    return ["--compress-mode=size" if nvcc_version(home) >= (12, 8) else "-Xfatbin=-compress-all"]


def _oldest_nvcc() -> tuple[int, ...]:
    return max(versions.OLDEST_NVCC, (int(cuda_major()), 0))


def find() -> Path | None:
    """The first toolkit whose nvcc is recent enough and has the major version of torch's CUDA."""
    return next(
        (home for home in _candidates() if _oldest_nvcc() <= nvcc_version(home) < (int(cuda_major()) + 1,)), None
    )


def require() -> Path:
    """As `find`, but stops with advice if there is none."""
    return find() or sys.exit(
        f"warpgemm needs nvcc {cuda_major()}.x, from {versions.text(_oldest_nvcc())}, to match torch's CUDA "
        f"{torch.version.cuda}. Set CUDA_HOME to such a toolkit, or install NVIDIA's wheels: "
        f"pip install -r {COMPILER_WHEELS}"
    )


if __name__ == "__main__":
    if "--install" in sys.argv and find() is None:
        subprocess.run([sys.executable, "-m", "pip", "install", "-r", COMPILER_WHEELS], stdout=sys.stderr, check=True)
    print(require())

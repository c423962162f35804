"""Finds a CUDA toolkit that matches torch.

Run as a script, it prints the toolkit's folder. With --install, it first installs NVIDIA's wheels if there is none.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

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


def _matches_torch(home: Path) -> bool:
    try:
        banner = subprocess.run([home / "bin" / "nvcc", "--version"], capture_output=True, text=True, check=False)
    except OSError:
        return False
    return re.search(rf"release {cuda_major()}\.", banner.stdout) is not None


def find() -> Path | None:
    """The first toolkit whose nvcc has the major version of torch's CUDA."""
    return next(filter(_matches_torch, _candidates()), None)


def require() -> Path:
    """As `find`, but stops with advice if there is none."""
    return find() or sys.exit(
        f"warpgemm needs nvcc {cuda_major()}.x, to match torch's CUDA {torch.version.cuda}. Set CUDA_HOME to such a "
        f"toolkit, or install NVIDIA's wheels: pip install -r {COMPILER_WHEELS}"
    )


if __name__ == "__main__":
    if "--install" in sys.argv and find() is None:
        subprocess.run([sys.executable, "-m", "pip", "install", "-r", COMPILER_WHEELS], stdout=sys.stderr, check=True)
    print(require())

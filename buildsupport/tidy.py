"""Runs clang-tidy on the host C++, and on the headers that it includes."""

import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from buildsupport import sources, targets, toolkit

ROOT = Path(__file__).resolve().parents[1]


def main() -> int:
    """Returns the exit status."""
    program = shutil.which("clang-tidy", path=str(Path(sys.executable).parent)) or "clang-tidy"
    torch_headers = Path(torch.__file__).parent / "include"
    foreign = [torch_headers, toolkit.require() / "include", sysconfig.get_path("include")]
    flags = ["-std=c++20", "-DAT_PER_OPERATOR_HEADERS", *targets.choose("").host_flags()]
    flags += [f"-I{ROOT / 'csrc'}", f"-I{ROOT / 'csrc' / 'include'}", *(f"-isystem{folder}" for folder in foreign)]

    def check(source: Path) -> bool:
        result = subprocess.run([program, "--quiet", source, "--", *flags], capture_output=True, text=True, check=False)
        print(f"clang-tidy {source.relative_to(ROOT)}\n{result.stdout}", end="", flush=True)
        if result.returncode != 0:
            print(result.stderr, end="", file=sys.stderr)
        return result.returncode == 0

    units = [ROOT / sources.host_unit(folder) for folder in ("ops", "python")]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, [*units, *sorted(ROOT.glob("csrc/kernels/*.cpp"))]))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())

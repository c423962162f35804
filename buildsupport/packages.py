"""Installs the last commit in each way that users do, into a fresh environment outside the checkout, and runs it."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


# NVRTC needs no GPU, but only a call on one would reach it through the public functions.
COMPILE_AN_EPILOGUE = """
import torch, warpgemm as wg
from warpgemm._epilogue import compiler, source
x = torch.ones(8, 8, dtype=torch.bfloat16)
assert compiler.compile_source(source.kernel(wg.epilogue(torch.tanh).explain(x, x).source, 1, 0), 90)
"""


def run(*command: str | Path, cwd: Path, **variables: str) -> str:
    """Its output. Stops, with that output, if the command fails."""
    print("+", *command, flush=True)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}\nthat command failed with status {result.returncode}")
    return result.stdout


class Sandbox:
    """A folder with a clone, and an environment that has only pip."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.clone = folder, folder / "clone"
        run("git", "clone", "--quiet", ROOT, self.clone, cwd=folder)
        venv.create(folder / "environment", with_pip=True)
        self.variables: dict[str, str] = {}

    def hide_compilers(self) -> None:
        """From now on, only the environment's own programs are found."""
        nowhere = str(self.folder / "nowhere")
        self.variables = {"PATH": str(self.folder / "environment" / "bin"), "CUDA_HOME": nowhere, "CUDA_PATH": nowhere}

    def python(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        """The environment's."""
        return run(self.folder / "environment" / "bin" / "python", *arguments, cwd=cwd or self.folder, **self.variables)

    def install(self, *arguments: str | Path) -> None:
        """Into the environment."""
        self.python("-m", "pip", "install", *arguments)

    def package(self, *command: str) -> Path:
        """The one file that the command makes in the clone's `dist`."""
        run(*command, cwd=self.clone)
        (made,) = (self.clone / "dist").iterdir()
        return made

    def headers(self) -> Path:
        """Their folder in the installed package."""
        return Path(self.python("-c", "import warpgemm; print(warpgemm.include_dir())").strip())

    def check_installation(self) -> None:
        """It runs the demo, compiles an epilogue, and has every source file, header and piece of type information."""
        print(self.python("-m", "warpgemm", "info"), self.python("-m", "warpgemm"), sep="")
        self.python("-c", COMPILE_AN_EPILOGUE)
        self.python("-m", "pip", "check")
        headers = self.headers()
        for source, installed in (("warpgemm", headers.parent), ("csrc/include", headers)):
            names = run("git", "ls-files", cwd=self.clone / source).splitlines()
            if missing := [name for name in names if not (installed / name).is_file()]:
                sys.exit(f"the installed package lacks these of {source}: {', '.join(missing)}")


def wheel(sandbox: Sandbox) -> None:
    """pip must choose the torch that the wheel was built for, or else importing fails."""
    made = sandbox.package("make", "wheel", f"PYTHON={sys.executable}", "WHEEL_ARCHITECTURES=9.0")
    sandbox.hide_compilers()
    sandbox.install(made, f"transformers=={version('transformers')}")
    sandbox.check_installation()


def sdist(sandbox: Sandbox) -> None:
    """Against a torch that is already installed, as the README shows."""
    sandbox.install(f"torch=={version('torch').partition('+')[0]}", "setuptools>=77", "ninja")
    made = sandbox.package(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')")
    sandbox.install("--no-build-isolation", made)
    sandbox.check_installation()


def git(sandbox: Sandbox) -> None:
    """An isolated build takes the newest torch, so the tests that need no GPU then run against that."""
    sandbox.install(f"git+{sandbox.clone.as_uri()}")
    sandbox.check_installation()

    pins = (ROOT / "requirements" / "test.txt").read_text(encoding="utf-8")
    requirements = sandbox.folder / "requirements.txt"
    requirements.write_text(re.sub(r"^(torch|torchvision|setuptools)==.*", r"\1", pins, flags=re.MULTILINE), "utf-8")
    sandbox.install("-r", requirements)
    shutil.rmtree(sandbox.clone / "warpgemm")  # so that the tests import, and read, the installed one
    (sandbox.clone / "warpgemm").symlink_to(sandbox.headers().parent)
    (sandbox.clone / "build").symlink_to(ROOT / "build")  # for the torch-free programs
    print(
        sandbox.python("-m", "pytest", "-q", "-m", "not gpu", "--numprocesses=2", "--dist=loadfile", cwd=sandbox.clone)
    )


WAYS: dict[str, Callable[[Sandbox], None]] = {"wheel": wheel, "sdist": sdist, "git": git}


def main() -> None:
    """Each way compiles the whole library."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    with tempfile.TemporaryDirectory(prefix="warpgemm-") as folder:
        WAYS[parser.parse_args().way](Sandbox(Path(folder)))


if __name__ == "__main__":
    main()

"""Runs ninja so that it shows which file it compiles, and how many are left, in the place of each command line."""

import os
import re
import subprocess
import sys
from pathlib import Path


def run_ninja(build_directory: str, *_: object, **__: object) -> None:
    """In the place of torch.utils.cpp_extension's own function, on the file that it has written."""
    script = Path(build_directory) / "build.ninja"
    rules = re.sub(r"^rule .*\n", r"\g<0>  description = $in\n", script.read_text(encoding="utf-8"), flags=re.MULTILINE)
    script.write_text(rules, encoding="utf-8")
    environment = {"NINJA_STATUS": "[%f of %t compiled, %e s] ", **os.environ}
    if subprocess.run(
        ["ninja", "-j", os.environ["MAX_JOBS"]], cwd=build_directory, env=environment, check=False
    ).returncode:
        sys.exit("warpgemm did not compile; the compiler's message is above")

"""DDP, FSDP2 and tensor parallelism: two gloo processes on the CPU, and one NCCL process on a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.distributed_cases import CASES

ROOT = Path(__file__).parents[2]


def torchrun(processes, script, *arguments, **environment):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={processes}", ROOT / script, *arguments]
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}", **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(
    scope="module",
    params=[("cpu", "gloo", 2), pytest.param(("cuda", "nccl", 1), marks=pytest.mark.gpu)],
    ids=lambda param: param[1],
)
def verdicts(request, tmp_path_factory):
    device, backend, processes = request.param
    folder = tmp_path_factory.mktemp("ranks")
    run = torchrun(processes, "tests/support/distributed_cases.py", device, backend, folder)
    assert run.returncode == 0, run.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(processes)]


@pytest.mark.parametrize("case", CASES)
def test_it_matches_a_single_process(verdicts, case):
    for of_rank in verdicts:
        assert of_rank[case] == "passed", of_rank[case]


@pytest.mark.parametrize(
    "how", ["tensor", *(pytest.param(how, marks=pytest.mark.exhaustive) for how in ("ddp", "fsdp"))]
)
def test_the_example_learns(device, how):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    run = torchrun(
        2 if device == "cpu" else min(torch.cuda.device_count(), 2), "examples/train_distributed.py", how, **hidden
    )
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    assert run.returncode == 0, run.stderr
    assert losses[4] < 0.9 * losses[0]

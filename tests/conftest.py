"""Runs a test on each device, and skips what needs a GPU where there is none."""

import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

# A graph from the compile caches would hide whether this test can compile it.
os.environ["TORCHINDUCTOR_FX_GRAPH_CACHE"] = "0"
os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Inductor's worker pool can hold up the exit for five minutes
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # scalar CPU code compiles far sooner, and needs no trial programs
os.environ["WARPGEMM_CACHE"] = tempfile.mkdtemp()  # the tests neither read nor replace the user's files

import pytest
import torch
from support import guards
from support.devices import kernel_capability, prefer_our_products
from support.kernel_runner import Runner

from warpgemm import _C


def pytest_addoption(parser):
    parser.addoption("--as-gpu", type=int, help="plan as if the GPU had this compute capability, such as 75")


def pytest_configure(config):
    if assumed := config.getoption("--as-gpu"):
        _C._assume_architecture(assumed)
        torch.cuda.get_device_capability = lambda device=None: divmod(assumed, 10)


def pytest_unconfigure():
    shutil.rmtree(os.environ["WARPGEMM_CACHE"], ignore_errors=True)


def pytest_runtest_setup(item):
    capability = kernel_capability()
    if item.get_closest_marker("gpu"):
        if capability is None:
            pytest.skip("needs a GPU")
        prefer_our_products()
        parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
        needs = [value for value in parameters if isinstance(value, _C.Arch)]
        needed = divmod(max([*needs, 80 if item.get_closest_marker("ampere") else 0]), 10)
        if capability < needed:
            pytest.skip("needs a GPU, and a build, of compute capability {}.{} or more".format(*needed))
    if item.get_closest_marker("hopper") and capability != (9, 0):
        pytest.skip("needs a Hopper GPU, and a build for it")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def run(request):
    return Runner(request.param)


@pytest.fixture(scope="module")
def guarded():
    """A process of its own, since PyTorch's allocator can be replaced only before its first use."""
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=guards.install) as process:
        yield process


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)

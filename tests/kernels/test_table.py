"""No kernel of the table goes untested."""

import re

import pytest
import torch
from support import experts, formulas, guards, layer, loss, packed_runner
from support.kernel_runner import DENSE_KINDS, kernel_params, kind_of
from support.oracle import gpu_kernels, profiled
from support.table import check_kernel

from warpgemm import _C


def test_each_kind_of_kernel_has_tests_that_force_every_one():
    assert {kind_of(kernel) for kernel in _C._kernels()} == {
        *DENSE_KINDS,
        *packed_runner.KINDS,
        *loss.KINDS,
        *layer.KINDS,
        *experts.KINDS,
        *formulas.KINDS,
    }


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_profiler_sees_each_instance_launch_a_kernel_of_its_own():
    built = [index for index, kernel in enumerate(_C._kernels()) if kind_of(kernel) not in formulas.KINDS]
    with profiled() as events:
        for index in built:
            check_kernel(index)
    products = [name for name in gpu_kernels(events) if "warpgemm::mainloop::" in name or "DotProductKernel" in name]
    assert len(set(products)) == len(built)
    dense = [name for name in products if not re.search("Limited<|Grouped<|Qkv", name)]  # these run several times
    assert len(set(dense)) == len(dense)


def damage_from_kernel(index):
    """An element that the kernel leaves unwritten is NaN, which fails the comparison with float64."""
    torch.manual_seed(0)
    guards.take_damage()
    check_kernel(index)
    check_kernel(index, is_aligned=False)
    if _C._kernels()[index].can_split_in_cluster:
        check_kernel(index, split=3)
    return guards.take_damage()


@pytest.mark.gpu
@pytest.mark.parametrize("index", kernel_params(lambda kernel: True))
def test_each_kernel_writes_all_of_its_results_and_nothing_around_them(guarded, index):
    assert guarded.submit(damage_from_kernel, index).result() == 0

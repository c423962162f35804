"""Every kernel of the table that has the gated epilogue or an activation's backward pass, against float64."""

import pytest
from support.kernel_runner import each_kernel, kind_of
from support.oracle import ACTIVATIONS

pytestmark = pytest.mark.gpu

gated = each_kernel(lambda kernel: kind_of(kernel) == "gated")
backward = each_kernel(lambda kernel: kind_of(kernel).endswith("backward"))


@gated
def test_gated_at_ragged_sizes(run):
    for _ in run.each_split():
        for size in [*run.ragged_sizes(), (70, 72, 0)]:
            run.check_gated(*size)


@gated
@pytest.mark.parametrize("n", [392, 391], ids=["aligned", "unaligned"])
def test_gated_with_each_activation_and_option(run, n):
    for activation in ACTIVATIONS:
        run.check_gated(300, n, 136, activation)
    for biases in [(False, False), (True, False), (False, True)]:
        run.check_gated(300, n, 136, biases=biases, saves=False)


@backward
def test_backward_at_ragged_sizes(run):
    for _ in run.each_split():
        for m, n, k in run.ragged_sizes():
            run.check_backward(m, (n + 7) // 8 * 8, k)  # other widths take a pass of their own


@backward
def test_backward_of_each_activation(run):
    for number, activation in enumerate(ACTIVATIONS):
        run.check_backward(300, 392, 136, activation, wants_hidden=number % 4 != 3)

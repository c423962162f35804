"""`grouped_linear`: groups of any size, offsets of any value, and every kernel."""

import pytest
import torch
from support import experts
from support.experts import SIZES, check_grouped, grouped_linear, grouped_tensors, offsets_of
from support.kernel_runner import kernel_params
from support.oracle import HALVES, gpu_kernels, profiled
from torch.utils.flop_counter import FlopCounterMode

import warpgemm as wg

ROWS = sum(SIZES) + 21


def arguments(device, dtype=torch.bfloat16, n=72, k=136, **options):
    return grouped_tensors(ROWS, len(SIZES), n, k, device, dtype, **options), offsets_of(SIZES, device)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("activation", [None, "gelu", "sigmoid"])
@pytest.mark.parametrize(("n", "k"), [(200, 136), (37, 45), (1, 1)])
def test_results_and_gradients(device, n, k, activation, dtype):
    check_grouped(*arguments(device, dtype, n, k), activation=activation)


@pytest.mark.parametrize("sizes", [[1], [5], [0, 0], [3, 2], [1] * 300, [2100, 4500]], ids=lambda sizes: str(sizes[:2]))
def test_few_rows_many_groups_and_several_bands_of_tiles(device, sizes):
    check_grouped(
        grouped_tensors(max(sum(sizes), 1), len(sizes), 264, 64, device, torch.bfloat16), offsets_of(sizes, device)
    )


@pytest.mark.parametrize("offsets", [[200, 3, -5, 300], [-(2**31), 5, 2**31 - 1, 12], [401, 402, 0, 0]], ids=str)
def test_offsets_that_fall_or_pass_the_last_row_are_read_as_the_nearest_that_do_not(device, offsets):
    tensors = grouped_tensors(400, 4, 72, 136, device, torch.bfloat16)
    check_grouped(tensors, torch.tensor(offsets, dtype=torch.int32, device=device))


def test_a_nan_stays_in_its_group_and_the_rest_is_never_read(device):
    tensors, offsets = arguments(device)
    x, weight = tensors["x"], tensors["weight"].requires_grad_()
    x[131:138] = x[sum(SIZES) :] = torch.nan  # group 5, and the rest
    y = wg.grouped_linear(x.requires_grad_(), weight, offsets, tensors["bias"], activation="sigmoid")
    y.backward(x.detach()[:, :72])
    assert y.isnan().any(1).nonzero().flatten().tolist() == list(range(131, 138))
    assert weight.grad.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [5]
    assert not y[sum(SIZES) :].any()
    assert not x.grad[sum(SIZES) :].any()
    assert not weight.grad[0].any()


@pytest.mark.parametrize("name", ["x", "weight", "bias", "offsets"])
def test_any_strides(device, name):
    tensors, offsets = arguments(device)
    if name == "offsets":
        offsets = offsets.repeat_interleave(2)[::2]
    else:
        tensors[name] = tensors[name].mT.contiguous().mT
    check_grouped(tensors, offsets)


def test_a_transposed_weights_gradient_has_its_layout(device):
    tensors, offsets = arguments(device, bias=False)
    stored = tensors["weight"].mT.contiguous().requires_grad_()
    assert torch.autograd.grad(wg.grouped_linear(tensors["x"], stored.mT, offsets).sum(), stored)[0].is_contiguous()


@pytest.mark.parametrize(("rows", "groups", "n", "k"), [(0, 3, 8, 8), (5, 0, 8, 8), (5, 3, 0, 8), (5, 3, 8, 0)])
def test_no_elements(device, rows, groups, n, k):
    tensors = {
        name: one.requires_grad_() for name, one in grouped_tensors(rows, groups, n, k, device, torch.bfloat16).items()
    }
    offsets = torch.arange(groups, device=device).int()
    y = wg.grouped_linear(**tensors, offsets=offsets)
    torch.testing.assert_close(y, grouped_linear(**tensors, offsets=offsets))
    y.sum().backward()
    assert not tensors["x"].grad.any()


def test_first_second_and_forward_derivatives():
    inputs = [one.requires_grad_() for one in grouped_tensors(6, 3, 2, 3, "cpu", torch.float64).values()]

    def function(x, weight, bias):
        return wg.grouped_linear(x, weight, offsets_of([2, 0, 3], "cpu"), bias, activation="silu")

    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_autocast_and_flops(device):
    tensors, offsets = arguments(device, torch.float32, bias=False)
    with torch.autocast(device, torch.bfloat16), FlopCounterMode(display=False) as counter:
        y = wg.grouped_linear(tensors["x"].requires_grad_(), tensors["weight"].requires_grad_(), offsets)
        y.sum().backward()
    assert (y.dtype, counter.get_total_flops()) == (torch.bfloat16, 3 * 2 * ROWS * 72 * 136)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"offsets": t["offsets"].long()}, "offsets is torch.int64, but must be torch.int32"),
        (lambda t: {"offsets": t["offsets"][:-1]}, "weight has shape"),
        (lambda t: {"offsets": t["offsets"].to("meta")}, "offsets is on device meta"),
        (lambda t: {"weight": t["weight"][0]}, "must be .groups, out_features, in_features."),
        (lambda t: {"bias": t["bias"][0]}, "bias has shape"),
        (lambda t: {"x": t["x"][None]}, "must be .rows, features."),
    ],
)
def test_an_error_names_the_argument(change, message):
    tensors, offsets = arguments("cpu")
    tensors["offsets"] = offsets
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"warpgemm.grouped_linear: .*{message}"):
        wg.grouped_linear(**tensors | change(tensors))


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("activation", [None, "sigmoid"])
def test_it_is_one_kernel(activation):
    tensors, offsets = arguments("cuda")
    with profiled() as events:
        wg.grouped_linear(**tensors, offsets=offsets, activation=activation)
    assert ["Grouped<" in name for name in gpu_kernels(events)] == [True]


@pytest.mark.gpu
@pytest.mark.parametrize("free_sms", [0, 126])
@pytest.mark.parametrize("index", kernel_params(lambda kernel: kernel.is_grouped))
def test_each_kernel(index, free_sms):
    with wg.leave_sms_free(min(free_sms, torch.cuda.get_device_properties().multi_processor_count - 6)):
        experts.check_kernel(index)


@pytest.mark.gpu
@pytest.mark.ampere
def test_windows_may_begin_far_outside_any_allocation():
    """A window is as large as its matrix, and rows that lie 1 MiB apart make that 2 GiB."""
    tensors = grouped_tensors(2048, 2, 64, 64, "cuda", torch.bfloat16)
    tensors["x"] = tensors["x"].new_empty(2048, 2**19)[:, :64].copy_(tensors["x"])
    check_grouped(tensors, offsets_of([1001, 1040], "cuda"))
    torch.cuda.empty_cache()
    tensors = grouped_tensors(2**16, 2, 8192, 8, "cuda", torch.bfloat16)  # and its output has a segment of its own
    y = wg.grouped_linear(**tensors, offsets=(offsets := offsets_of([3, 60000], "cuda")))
    torch.testing.assert_close(y, grouped_linear(**tensors, offsets=offsets), rtol=0.02, atol=0.02)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_float32_is_refused_and_leaves_the_context_alive():
    tensors, offsets = arguments("cuda", torch.float32)
    with pytest.raises(RuntimeError, match="needs 16-bit floats"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        wg.grouped_linear(**tensors, offsets=offsets)
    check_grouped(tensors, offsets)

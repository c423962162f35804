"""`linear_cross_entropy` and `linear_log_probs` against float64, beside eager PyTorch."""

import io
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import loss
from support.kernel_runner import kernel_params
from support.loss import assert_as_good_as_eager, check_loss, eager_log_probs, eager_loss, head, results, widened
from support.oracle import HALVES, among_nans, each_transform, profiled, relative_error, vendor_products
from torch.utils.flop_counter import FlopCounterMode

import warpgemm as wg
from warpgemm import _C

OPTIONS = [
    {},
    {"label_smoothing": 0.1},
    {"softcap": 3.0},
    {"logit_scale": 0.3},
    {"z_loss": 0.01},
    {"label_smoothing": 0.2, "z_loss": 0.01, "logit_scale": 1.5},
    {"label_smoothing": 0.1, "softcap": 5.0, "logit_scale": 2.0, "z_loss": 0.1},
]
LOSS_SCALE = 256.0  # as a loss scaler's, without which fp16 gradients underflow


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_each_option_and_reduction(device, dtype, options):
    for reduction in ("mean", "sum", "none"):
        factor = 0.7 * (LOSS_SCALE if reduction == "mean" else 1)
        check_loss(head((3, 111), 1003, 72, device, dtype), factor, reduction=reduction, **options)


@pytest.mark.parametrize("size", [(1, 64, 8), (5, 2, 3), (129, 65, 1), (130, 7, 130), (257, 4099, 264), ((), 50, 16)])
def test_any_size(device, size):
    for reduction in ("sum", "none"):
        x, weight, target, bias = tensors = head(*size, device, ignored=0)
        got = results(wg.linear_cross_entropy, tensors, reduction=reduction)
        for ours, exact in zip(got, results(eager_loss, widened(tensors), reduction=reduction), strict=True):
            assert relative_error(ours, exact) < 0.02
        torch.testing.assert_close(
            got[0], wg.linear_cross_entropy(x.detach(), weight.detach(), target, bias.detach(), reduction=reduction)
        )


def test_a_vocabulary_of_one_word_has_no_loss(device):
    tensors = head(9, 1, 16, device, ignored=0)
    for function, keywords in [(wg.linear_cross_entropy, {}), (wg.linear_log_probs, {"entropy": True})]:
        assert all((one == 0).all() for one in results(function, tensors, **keywords))


@pytest.mark.parametrize("trains", list(itertools.product([False, True], repeat=3)), ids=str)
def test_any_of_the_operands_may_be_frozen(device, trains):
    x, weight, target, bias = head(200, 500, 64, device)
    tensors = [one.requires_grad_(flag) for one, flag in zip((x, weight, bias), trains, strict=True)]
    for reduction in ("mean", "none"):
        check_loss((*tensors[:2], target, tensors[2]), reduction=reduction, label_smoothing=0.1)
        check_loss((*tensors[:2], target), reduction=reduction)


def test_a_tied_weight_gets_both_gradients(device):
    _, weight, target, _ = head(300, 500, 64, device)
    ids = torch.randint(500, (300,), device=device)
    tied = [
        lambda weight, f=f: f(F.embedding(ids, weight), weight, target) for f in (wg.linear_cross_entropy, eager_loss)
    ]
    assert_as_good_as_eager(*tied, [weight])


def test_operands_of_any_layout(device):
    x, weight, target, bias = head((4, 60), 333, 72, device)
    for layout in ({"offset": 1}, {"transposed": True}):
        crooked = [among_nans(one.detach(), **layout).requires_grad_() for one in (x, weight)]
        for reduction in ("mean", "none"):
            check_loss(
                (crooked[0][:, :-1], crooked[1], target[:, 1:], bias.repeat_interleave(2)[::2]), reduction=reduction
            )
    assert torch.equal(wg.linear_cross_entropy(x, weight, target.int()), wg.linear_cross_entropy(x, weight, target))


def test_another_ignore_index(device):
    x, weight, target, bias = head(200, 50, 32, device, ignored=0)
    check_loss((x, weight, target, bias), ignore_index=0)


@pytest.mark.parametrize("spread", [0.02, 30.0, 300.0])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_nearly_uniform_logits_and_vast_losses(device, dtype, spread):
    check_loss(head(256, 3000, 128, device, dtype, spread, ignored=0)[:3], LOSS_SCALE)


def test_a_confident_model_keeps_its_small_loss_and_gradients(device):
    _, weight, target, _ = head(300, 1000, 256, device, spread=1.0, ignored=0)
    tensors = (weight.detach()[target] * 25).requires_grad_(), weight, target
    exact = results(eager_loss, widened(tensors))
    assert 0 < exact[0] < 1e-4
    for ours, want in zip(results(wg.linear_cross_entropy, tensors), exact, strict=True):
        assert relative_error(ours, want) < 0.01


def test_a_bias_of_minus_infinity_forbids_a_word(device):
    x, weight, target, bias = head(200, 500, 64, device, ignored=0)
    bias.detach()[300:] = -math.inf
    check_loss((x, weight, target % 300, bias))
    masked = results(wg.linear_log_probs, (x, weight, target % 300, bias), entropy=True)
    cut = results(eager_log_probs, widened((x, weight[:300], target % 300, bias[:300])), entropy=True)
    assert all(relative_error(ours[:300], want) < 0.01 for ours, want in zip(masked, cut, strict=True))
    assert wg.linear_cross_entropy(x, weight, target * 0 + 400, bias) == math.inf


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("tokens", [0, 300])
def test_with_no_token_that_counts_the_gradients_are_zero(device, dtype, tokens):
    tensors = head(tokens, 500, 64, device, dtype, ignored=1)
    for reduction in ("mean", "sum", "none"):
        value, *gradients = results(wg.linear_cross_entropy, tensors, reduction=reduction, label_smoothing=0.1)
        assert value.isnan() if reduction == "mean" else (value == 0).all()
        assert all((gradient == 0).all() for gradient in gradients)


def test_an_ignored_token_may_hold_nan(device):
    x, weight, target, bias = head(300, 500, 64, device)
    for reduction in ("mean", "none"):
        clean = results(wg.linear_cross_entropy, (x, weight, target, bias), reduction=reduction)
        dirty = x.detach().masked_fill(target[:, None] < 0, math.nan).requires_grad_()
        assert all(
            map(
                torch.equal, clean, results(wg.linear_cross_entropy, (dirty, weight, target, bias), reduction=reduction)
            )
        )


@pytest.mark.parametrize("wrong", [-1, 500, 2**31 + 5, 2**32, -(2**63)])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_target_out_of_range_gives_nan(device, dtype, wrong):
    x, weight, target, bias = tensors = head(200, 500, 64, device, dtype, ignored=0)
    target[7] = wrong
    value, of_x, of_weight, _ = results(wg.linear_cross_entropy, tensors)
    assert value.isnan()
    assert of_x.isnan().any(1).nonzero().tolist() == [[7]]
    assert of_weight.isnan().any()
    for each in (wg.linear_cross_entropy(*tensors, reduction="none"), wg.linear_log_probs(x, weight, target, bias)):
        assert each.isnan().nonzero().tolist() == [[7]]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_backward_may_run_twice_and_every_run_gives_the_same_bits(device, dtype):
    x, weight, _, bias = tensors = head(600, 2000, 136, device, dtype)
    for factor in (300, 1):
        value = wg.linear_cross_entropy(*tensors) * factor
        first, *later = (
            torch.autograd.grad(value, (x, weight, bias), retain_graph=keeps) for keeps in (True, True, False)
        )
        for other in (*later, results(wg.linear_cross_entropy, tensors, factor)[1:]):
            assert all(map(torch.equal, first, other))


@pytest.mark.gpu
def test_the_last_backward_pass_copies_no_gradient():
    _, weight, *_ = tensors = head(64, 4096, 1024, "cuda")
    value = wg.linear_cross_entropy(*tensors) / 3
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value.backward()
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 2


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}, {"temperature": 2.0, "softcap": 3.0}], ids=str)
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
def test_log_probs_and_entropy(device, dtype, options):
    tensors = head((2, 150), 1003, 72, device, dtype, ignored=0)
    for entropy in (False, True):
        assert_as_good_as_eager(wg.linear_log_probs, eager_log_probs, tensors, entropy=entropy, **options)


def test_first_and_second_derivatives_in_float64(device):
    x, weight, target, bias = head(5, 7, 4, device, torch.float64)
    for function in (
        lambda *t: wg.linear_cross_entropy(*t[:2], target, t[2], **OPTIONS[-1]),
        lambda *t: torch.ops.warpgemm._cross_entropy(
            *t[:2], target, t[2], -100, 2.0, 0.0, -1, False, 0.1, 0.1, True, *[False] * 3
        )[0],
        lambda *t: wg.linear_log_probs(*t[:2], target.clamp_min(0), t[2], softcap=3.0, entropy=True),
    ):
        assert torch.autograd.gradcheck(function, (x, weight, bias), check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, (x, weight, bias))


@each_transform
def test_torch_func(device, transform):
    x, weight, target, _ = (one.detach() for one in head((3, 5), 11, 8, device, torch.float64))
    ours, theirs = (
        transform(lambda x, f=f: f(x, weight, target[0].expand(x.shape[:-1])), x)
        for f in (wg.linear_cross_entropy, eager_loss)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_autocast(device, dtype):
    tensors = head(300, 500, 64, device, torch.float32)
    assert_as_good_as_eager(
        *map(torch.autocast(device, dtype), (wg.linear_cross_entropy, eager_loss)), tensors, LOSS_SCALE
    )


def test_a_token_has_the_same_bits_in_any_batch(device):
    x, weight, target, bias = head(300, 1003, 136, device, ignored=0)
    with wg.batch_invariant():
        logs, entropies = wg.linear_log_probs(x, weight, target, bias, entropy=True)
        (of_x,) = torch.autograd.grad(wg.linear_cross_entropy(x, weight, target, reduction="sum"), x)
        for part in (slice(1), slice(170, 300)) if device == "cuda" else (slice(5, 8),):
            own = wg.linear_log_probs(x[part], weight, target[part], bias, entropy=True)
            assert torch.equal(torch.stack(own), torch.stack([logs[part], entropies[part]]))
            value = wg.linear_cross_entropy(x[part], weight, target[part], reduction="sum")
            assert torch.equal(torch.autograd.grad(value, x)[0][part], of_x[part])


def test_flops_count_the_products_that_are_made():
    x, weight, target, _ = head(32, 50, 16, "cpu")
    for trains_weight, reduction, products in [(True, "mean", 3), (False, "mean", 2), (True, "none", 4)]:
        with FlopCounterMode(display=False) as counter:
            results(wg.linear_cross_entropy, (x, weight.requires_grad_(trains_weight), target), reduction=reduction)
        assert counter.get_total_flops() == products * 2 * 32 * 50 * 16


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.zeros(6)}, TypeError, "target is torch.float32, but must hold the indices"),
        ({"target": torch.zeros(5, dtype=torch.long)}, ValueError, r"target has shape \[5\], but must have \[6\]"),
        ({"target": torch.zeros(6, dtype=torch.long, device="meta")}, RuntimeError, "target is on device meta"),
        ({"weight": torch.zeros(9, 3)}, ValueError, "has 4 features, but weight"),
        ({"weight": torch.zeros(0, 4)}, ValueError, "weight has no rows"),
        ({"weight": torch.zeros(9, 4).half()}, TypeError, "weight is torch.float16"),
        ({"weight": wg.QuantizedLinear(4, 9, scheme="int8").weight}, TypeError, "weight is a PackedWeight"),
        ({"bias": torch.zeros(8)}, ValueError, r"bias has shape \[8\]"),
        ({"reduction": "average"}, ValueError, "reduction 'average' is unknown"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be from 0 to 1"),
        ({"softcap": 0.0}, ValueError, "softcap must be None or positive"),
        ({"logit_scale": math.nan}, ValueError, "logit_scale must be finite"),
        ({"z_loss": -1.0}, ValueError, "z_loss must be finite and not negative"),
        ({"temperature": 0.0}, ValueError, "temperature must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_argument_is_named(change, error, message):
    arguments = {"x": torch.zeros(6, 4), "weight": torch.zeros(9, 4), "target": torch.zeros(6, dtype=torch.long)}
    with pytest.raises(error, match=message):
        (wg.linear_log_probs if "temperature" in change else wg.linear_cross_entropy)(**arguments | change)


def samples(device):
    x, weight, target, bias = head((3, 5), 24, 16, device)
    plain = x.detach(), weight.detach(), target, bias.detach(), -100, 0.5, 3.0, -1, False
    statistics = torch.rand(3, 5, 4, device=device)
    return [
        ("linear_cross_entropy", (x, weight, target, bias), {"z_loss": 0.1}),
        ("linear_cross_entropy", (x, weight.detach(), target), {"reduction": "none", "label_smoothing": 0.1}),
        ("linear_log_probs", (x, weight, target.clamp_min(0), bias), {"entropy": True}),
        ("_logit_statistics", (*plain, True), {}),
        ("_logit_statistics_backward", (*plain, statistics, statistics.cos(), True, False, True), {}),
        ("_cross_entropy", (*plain, 0.0, 0.0, True, False, True, True), {}),
        ("_rescale", (weight.detach().T, statistics.sum()), {}),
    ]


@pytest.mark.parametrize("index", range(7))
def test_opcheck(device, index):
    name, arguments, keywords = samples(device)[index]
    assert set(torch.library.opcheck(getattr(torch.ops.warpgemm, name).default, arguments, keywords).values()) == {
        "SUCCESS"
    }


def both_losses(x, weight, target, bias):
    logs, entropies = wg.linear_log_probs(x, weight, target.clamp_min(0), bias, entropy=True)
    return wg.linear_cross_entropy(x, weight, target, bias, label_smoothing=0.1), logs + entropies


def test_one_compiled_graph_serves_every_batch(device):
    torch.compiler.reset()
    compiled = torch.compile(both_losses, fullgraph=True, dynamic=True)
    for call, tokens in enumerate([(3, 5), (7, 50)]):
        tensors = head(tokens, 200, 32, device)
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            for ours, want in zip(results(compiled, tensors), results(both_losses, tensors), strict=True):
                assert relative_error(ours, want.double()) < 0.004


class Losses(torch.nn.Module):
    forward = staticmethod(both_losses)


@pytest.mark.parametrize("decomposes", [False, True])
def test_an_exported_program_trains_at_any_batch(device, decomposes):
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(Losses(), head(9, 200, 32, device), dynamic_shapes=(batch, None, batch, None))
    torch.export.save(program.run_decompositions() if decomposes else program, file := io.BytesIO())
    tensors = head(70, 200, 32, device)
    for ours, want in zip(
        results(torch.export.load(file).module(), tensors), results(both_losses, tensors), strict=True
    ):
        assert relative_error(ours, want.double()) < 0.004


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_cuda_graph_follows_new_targets(dtype):
    """A capture also proves that the host never waits for the device."""
    tensors, stream = head(600, 2000, 136, "cuda", dtype), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        results(both_losses, tensors)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            replayed = results(both_losses, tensors)
        for ignored, spread in [(0.0, 2.0), (0.9, 2.0), (0.5, 50.0)]:
            for old, new in zip(tensors, head(600, 2000, 136, "cuda", dtype, spread, ignored), strict=True):
                old.detach().copy_(new.detach())
            graph.replay()
            assert all(map(torch.equal, replayed, results(both_losses, tensors)))


@pytest.mark.gpu
@pytest.mark.parametrize("index", kernel_params(lambda kernel: kernel.has_limits))
def test_each_kernel(index):
    for reduction in ("none", "mean"):
        loss.check_kernel(index, is_aligned=False, reduction=reduction)
        if _C._kernels()[index].can_split_in_workspace:
            loss.check_kernel(index, workspace_splits=3, reduction=reduction)


@pytest.mark.gpu
@pytest.mark.ampere
@pytest.mark.parametrize("arch", [wg.Arch.Sm75, wg.Arch.Sm80])
def test_older_architectures(arch):
    for dtype in HALVES:
        with wg.use_arch(arch):
            check_loss(head(300, 1003, 72, "cuda", dtype), LOSS_SCALE, label_smoothing=0.1)


def extra_gib(tensors, **keywords):
    """The peak beyond the operands and their gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with profiled() as events:
        got = results(wg.linear_cross_entropy, tensors, **keywords)
    assert not vendor_products(events)
    return (torch.cuda.max_memory_allocated() - before - sum(one.nbytes for one in got)) / 2**30, got


def eager_in_parts(x, weight, target, factor):
    """The parts of the weight's gradient are added in float64, so that eager loses nothing by being cut up."""
    total, of_x, of_weight = 0, [], 0
    for rows, own in zip(x.split(1024), target.split(1024), strict=True):
        part = eager_loss(rows, weight, own, reduction="sum") / (target >= 0).sum()
        gradients = torch.autograd.grad(part * factor, (rows, weight))
        total, of_x, of_weight = total + part.detach(), [*of_x, gradients[0]], of_weight + gradients[1].double()
    return total, torch.cat(of_x), of_weight


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("tokens", "ignored"), [(8192, 0.0), (8192, 0.6), (30000, 0.0), (30000, 0.7)])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_many_chunks_lose_no_precision_and_take_bounded_memory(dtype, tokens, ignored):
    tensors = head(tokens, 128256, 256, "cuda", dtype, ignored=ignored)[:3]
    gib, got = extra_gib(tensors, factor=65536.0)
    assert gib < 1.1 + (tokens > 8192) * 4 * 128256 * 256 / 2**30
    exact, eager = (eager_in_parts(*operands, 65536.0) for operands in (widened(tensors), tensors))
    assert relative_error(got[0], exact[0]) < 1e-6
    for ours, theirs, wanted in zip(got[1:], eager[1:], exact[1:], strict=True):
        assert relative_error(ours, wanted) < 2 * relative_error(theirs, wanted)
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("function", "name"), [(wg.linear_cross_entropy, "logit_scale"), (wg.linear_log_probs, "temperature")]
)
def test_a_learned_scale_is_refused_and_not_left_without_its_gradient(function, name):
    with pytest.raises(TypeError, match=f"{name} must be a Python number"):
        function(*head(4, 10, 8, "cpu"), **{name: torch.tensor(2.0, requires_grad=True)})

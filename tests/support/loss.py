"""An output layer for tests, the loss as eager PyTorch computes it, and the error that ours may have beside that."""

import torch
import torch.nn.functional as F

import warpgemm as wg
from support.kernel_runner import DTYPES, forced
from support.oracle import randn
from warpgemm import _C

KINDS = ("logits", "logit_gradient", "limited_linear")


def head(tokens, words, width, device, dtype=torch.bfloat16, spread=2.0, ignored=0.2):
    """x, weight, target and bias. The logits have a standard deviation of `spread`."""
    leading = tokens if isinstance(tokens, tuple) else (tokens,)
    x = randn(*leading, width, device=device, dtype=dtype)
    weight = randn(words, width, device=device, dtype=dtype, scale=spread * max(width, 1) ** -0.5)
    target = (torch.rand(leading, device=device) ** 3 * words).long()  # the first words are frequent
    target[torch.rand(leading, device=device) < ignored] = -100
    bias = randn(words, device=device, dtype=dtype)
    return x.requires_grad_(), weight.requires_grad_(), target, bias.requires_grad_()


def eager_logits(x, weight, bias, softcap=None, logit_scale=1.0):
    logits = F.linear(x, weight, bias)
    logits = logits if logit_scale == 1 else logits * logit_scale
    logits = logits if softcap is None else (logits / softcap).tanh() * softcap
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def eager_loss(x, weight, target, bias=None, *, softcap=None, logit_scale=1.0, z_loss=0.0, reduction="mean", **rest):
    logits = eager_logits(x, weight, bias, softcap, logit_scale).reshape(-1, len(weight))
    losses = F.cross_entropy(logits, target.reshape(-1), reduction="none", **rest)
    is_counted = target.reshape(-1) != rest.get("ignore_index", -100)
    losses = losses + z_loss * logits.logsumexp(1).square() * is_counted if z_loss else losses
    if reduction == "none":
        return losses.view(target.shape)
    return losses.sum() / is_counted.sum() if reduction == "mean" else losses.sum()


def eager_log_probs(x, weight, target, bias=None, *, temperature=1.0, softcap=None, entropy=False):
    logs = (eager_logits(x, weight, bias, softcap) / temperature).log_softmax(-1)
    chosen = logs.gather(-1, target[..., None])[..., 0]
    return (chosen, -(logs.exp() * logs).sum(-1)) if entropy else chosen


def results(function, tensors, factor=1.0, **keywords):
    """The outputs, then the gradients of whatever trains. Each token's output has a different gradient."""
    outputs = function(*tensors, **keywords)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    waves = [torch.arange(i, i + y.numel(), device=y.device).view(y.shape).cos() for i, y in enumerate(outputs)]
    trained = [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    total = sum((y * wave).sum() for y, wave in zip(outputs, waves, strict=True)) * factor
    return [y.detach() for y in outputs] + list(torch.autograd.grad(total, trained) if trained else ())


def widened(tensors):
    return [
        one.detach().double().requires_grad_(one.requires_grad) if one is not None and one.is_floating_point() else one
        for one in tensors
    ]


def assert_as_good_as_eager(ours, eager, tensors, factor=1.0, **keywords):
    """Against float64, within twice eager's error. The floor is for results that eager happens to get nearly exact."""
    got, theirs = (results(function, tensors, factor, **keywords) for function in (ours, eager))
    for index, exact in enumerate(results(eager, widened(tensors), factor, **keywords)):
        assert (got[index].shape, got[index].dtype) == (theirs[index].shape, theirs[index].dtype)
        error, allowed = ((one[index].double() - exact).norm().item() for one in (got, theirs))
        rounding = torch.finfo(got[index].dtype).eps * (1 / 8 if got[index].itemsize == 2 else 8)
        assert error <= 2 * max(allowed, rounding * exact.norm().item()), f"result {index}: {error} against {allowed}"


def check_loss(tensors, factor=1.0, **keywords):
    assert_as_good_as_eager(wg.linear_cross_entropy, eager_loss, tensors, factor, **keywords)


def loss_by_wide_products(x, weight, target, bias, *, reduction):
    """It rounds where eager does, but runs none of cuBLAS's 16-bit kernels, which compute-sanitizer cannot follow."""
    wide = torch.promote_types(x.dtype, torch.float32)
    logits = F.linear(x.to(wide), weight.to(wide), bias.to(wide)).to(x.dtype)
    return F.cross_entropy(logits.to(wide), target, reduction=reduction)


def check_kernel(index, is_aligned=True, workspace_splits=1, reduction="none"):
    """The loss and its gradients, with that kernel for the one product that it serves."""
    dtype = DTYPES[_C._kernels()[index].dtype]
    x, weight, target, bias = head(700, 1000 if is_aligned else 1001, 456, "cuda", dtype, ignored=0.4)
    tensors = x, weight, target, bias.detach()
    with forced(index, workspace_splits=workspace_splits):
        assert_as_good_as_eager(wg.linear_cross_entropy, loss_by_wide_products, tensors, 64, reduction=reduction)

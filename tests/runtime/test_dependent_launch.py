"""Our kernels start while the one before them ends, and must not read anything until it has."""

import pytest
import torch
import triton
import triton.language as tl
from support.blocks import GATED_MLP, MLP
from support.packed import BEFORE_HOPPER, SCHEMES, packed_layer
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

import warpgemm as wg

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


@triton.jit(do_not_specialize=["count"])
def copy_late(source, to, count):
    """Lets the next kernel start, and only a millisecond later writes its operand."""
    gdc_launch_dependents()
    start = globaltimer()
    while globaltimer() - start < 1_000_000:
        pass
    for first in range(tl.program_id(0) * 4096, count, tl.num_programs(0) * 4096):
        at = first + tl.arange(0, 4096)
        tl.store(to + at, tl.load(source + at, at < count), at < count)


def assert_waits_for_each(function, tensors):
    expected = function(*tensors)
    for number, tensor in enumerate(tensors):
        values = tensor.clone()
        tensor.fill_(torch.nan if tensor.is_floating_point() else 68)  # as sparse metadata, a valid pattern
        copy_late[(4,)](values, tensor, tensor.numel())
        assert all(map(torch.equal, function(*tensors), expected)), number


@pytest.mark.parametrize("arch", [wg.Arch.Sm90, wg.Arch.Sm80])
@pytest.mark.parametrize("size", [(1, 768, 3072), (64, 4096, 512), (512, 768, 768), (4096, 3072, 256), (300, 201, 515)])
def test_forward(size, arch):
    x, gate, gate_bias, up, up_bias, *_ = GATED_MLP.tensors(*size, "cuda").values()
    residual = wg.linear(x, gate)
    with wg.use_arch(arch):
        assert_waits_for_each(
            lambda *t: [wg.linear(*t[:3], activation="gelu", residual=t[3])], [x, gate, up_bias, residual]
        )
        assert_waits_for_each(lambda *t: [wg.gated_linear(*t)], [x, gate, up, gate_bias, up_bias])


@pytest.mark.parametrize("size", [(4096, 1536, 576), (30000, 128, 64)])
def test_backward(size):
    x, w1, _, w2, _, dy = MLP.tensors(*size, "cuda").values()
    z, u, dz = (torch.randn_like(wg.linear(x, w1)) for _ in range(3))
    ops, gelu, bfloat16 = torch.ops.warpgemm, 3, 15
    assert_waits_for_each(lambda dy, w, z, u: ops._hidden_backward(dy, w.T, z, u, gelu, True, -1), [dy, w2, z, u])
    assert_waits_for_each(lambda dz, z, u: ops._hidden_backward(dz, None, z, u, gelu, True, -1), [dz, z, u])
    assert_waits_for_each(lambda dz, z: ops._epilogue_backward(dz, z, gelu, bfloat16, True, True), [dz, z])
    assert_waits_for_each(lambda *t: [ops._gemm_pair(t[0], t[1].T, t[2], t[1].T, t[3], -1)], [dz, w1, u, dy])
    assert_waits_for_each(
        lambda dz, x: ops._gemm_summing(dz.T, x.T, None, None, None, 1, 1, 0, bfloat16, -1, -1), [dz, x]
    )


@pytest.mark.parametrize("rows", [1, 512])
@pytest.mark.parametrize(
    ("scheme", "arch"), [*((each, wg.Arch.Sm90) for each in SCHEMES), *((each, wg.Arch.Sm89) for each in BEFORE_HOPPER)]
)
def test_packed_weights(scheme, rows, arch):
    layer, x = packed_layer(scheme, 1024, 1024, "cuda").requires_grad_(False), torch.randn(rows, 1024).cuda().bfloat16()
    with wg.use_arch(arch):
        assert_waits_for_each(lambda *_: [layer(x)], [x, layer.weight_values, layer.weight_metadata, layer.bias])
    assert_waits_for_each(lambda *_: [layer.weight._dense()], [layer.weight_values, layer.weight_metadata])

"""Seeded random products, over size, layout, dtype, class, architecture and epilogue, with poison on all sides."""

import contextlib
import random

import pytest
import torch
from support import guards
from support.devices import kernel_capability
from support.oracle import ACTIVATIONS, HALVES, among_nans, assert_within, expect, expect_gated, layer, randn
from support.packed import BEFORE_HOPPER, expect_layer, packed_layer

import warpgemm as wg

SHARDS, ON_GPU, ON_CPU = 40, 20_000, 600


def size(dice, largest):
    """Tiny, at the edge of a tile, or anything."""
    edge = dice.choice([8, 16, 64, 128, 256]) * dice.randint(1, 6) + dice.choice([-8, -1, 0, 0, 1, 8])
    return max(1, min(dice.choice([dice.randint(1, 9), edge, edge, dice.randint(1, largest)]), largest))


def laid_out(dice, tensor):
    transposed = tensor.dim() > 1 and dice.random() < 0.3
    return among_nans(tensor, transposed=transposed, offset=dice.choice([0, 0, 0, 1, 3, 8]))


def epilogue(dice, bias, residual):
    addends = {"bias": bias, "residual": dice.choice([residual, residual, residual[..., :1, :], residual[..., :1]])}
    chosen = {name: laid_out(dice, tensor) if dice.random() < 0.6 else None for name, tensor in addends.items()}
    return {**chosen, "activation": dice.choice([None, *ACTIVATIONS])}


def dense(dice, sizes, device):
    dtype = dice.choice([*HALVES, *HALVES, torch.float32, torch.float64])
    op_class = dice.choice([None] * 5 + [wg.OpClass.Simt, wg.OpClass.WmmaTensorOp, wg.OpClass.TensorOp])
    x, weight, *addends = layer(*sizes, device, dtype)
    options = epilogue(dice, *addends)
    out_dtype = torch.float32 if dtype in HALVES and dice.random() < 0.2 else None
    operands = laid_out(dice, x), laid_out(dice, weight)
    y = wg.linear(*operands, **options, out_dtype=out_dtype, op_class=op_class)
    is_plain = options["residual"] is None and options["activation"] is None and out_dtype is None
    if device == "cpu" and dtype in HALVES and is_plain and x.dim() > 2 and options["bias"] is not None:
        return y, (torch.nn.functional.linear(*operands, options["bias"]).double(), 0)  # which may round twice
    return y, expect(x, weight.T, **options, tf32=dtype == torch.float32 and op_class not in (None, wg.OpClass.Simt))


def gated(dice, sizes, device):
    x, gate, bias, _ = layer(*sizes, device, dice.choice(HALVES))
    tensors = x, gate, gate.flip(0), bias, randn(*bias.shape, device=device, dtype=x.dtype)
    activation = dice.choice(list(ACTIVATIONS))
    y = wg.gated_linear(*(laid_out(dice, tensor) for tensor in tensors), activation=activation)
    return y, expect_gated(*tensors, activation)


def packed(dice, sizes, device, schemes=BEFORE_HOPPER):
    x, _, *addends = layer(*sizes, device, dice.choice(HALVES))
    own = packed_layer(dice.choice(schemes), *sizes[1:], device, x.dtype, group_size=dice.choice([32, 64, 128]))
    options = epilogue(dice, *addends)
    return wg.linear(laid_out(dice, x), own.weight, **options), expect_layer(own, x, **options)


def block_scaled(dice, sizes, device):
    return packed(dice, sizes, device, ["fp8_block"])


@torch.no_grad()
def check(seed, device, largest):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    rows = (dice.randint(2, 3),) * (dice.random() < 0.2) + (size(dice, largest),)
    sizes = rows, size(dice, largest), size(dice, largest)
    kind = dice.choice([dense, dense, gated, packed, packed] * 3 + [block_scaled])
    is_older = dice.random() < 0.25 and device == "cuda" and kernel_capability() > (8, 9)
    try:
        with wg.use_arch(wg.Arch.Sm89) if is_older and kind is not block_scaled else contextlib.nullcontext():
            assert_within(*kind(dice, sizes, device))
        assert device == "cpu" or guards.take_damage() == 0, "a write outside a tensor"
    except AssertionError as error:
        raise AssertionError(f"seed {seed}, {kind.__name__} at {sizes}: {error}") from None


def check_on_the_gpu(seeds):
    for seed in seeds:
        check(seed, "cuda", 1500)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_on_the_cpu(shard):
    for seed in range(shard, ON_CPU, SHARDS):
        check(seed, "cpu", 70)


@pytest.mark.gpu
@pytest.mark.parametrize("shard", range(SHARDS))
def test_on_the_gpu_between_guard_bands(guarded, shard):
    guarded.submit(check_on_the_gpu, range(shard, ON_GPU, SHARDS)).result()


@pytest.mark.gpu
@pytest.mark.parametrize(("offset", "damage"), [(-1, 1), (0, 0), (99, 0), (100, 1)])
def test_the_guards_notice_one_byte_outside_a_tensor(guarded, offset, damage):
    assert guarded.submit(guards.damage_from_a_write, 100, offset).result() == damage

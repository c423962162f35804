"""Many launches at once, and too little memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from support.blocks import GATED_MLP
from support.oracle import assert_linear, layer
from support.packed import SCHEMES, packed_layer

import warpgemm as wg

pytestmark = pytest.mark.gpu


def mixed_work():
    sizes = [(1, 4096, 4096), (16, 768, 3072), (1024, 768, 3072), (2048, 3072, 768), (300, 203, 515)]
    work = [partial(wg.linear, *layer(*size, "cuda")[:3], activation="gelu") for size in sizes]
    work.append(partial(GATED_MLP.ours, **GATED_MLP.tensors(500, 1536, 576, "cuda")))
    work.append(partial(wg.gemm, *(torch.randn(200, 200, device="cuda") for _ in range(2))))
    for scheme in SCHEMES:
        packed = packed_layer(scheme, 2048, 2048, "cuda").requires_grad_(False)
        work += [partial(packed, torch.randn(rows, 2048, device="cuda").bfloat16()) for rows in (8, 1000)]
    return work


def test_ten_thousand_launches_on_four_streams_and_two_threads_beside_a_busy_kernel():
    work = mixed_work()
    expected = [call() for call in work]
    streams, busy = [torch.cuda.Stream() for _ in range(4)], [torch.cuda.Stream() for _ in range(4)]
    differs = torch.zeros(len(streams), dtype=torch.bool, device="cuda")
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()

    def run(thread):
        for number in range(5000):
            if number % 250 == 0:
                with torch.cuda.stream(busy[number // 250 % len(busy)]):
                    torch.cuda._sleep(20_000_000)  # holds an SM, which a persistent grid then has to wait for
            own, which = 2 * thread + number % 2, (number + 7 * thread) % len(work)
            with torch.cuda.stream(streams[own]):
                differs[own : own + 1].logical_or_((work[which]() != expected[which]).any())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    torch.cuda.synchronize()
    assert torch.cuda.memory_allocated() == before
    assert not differs.any()


def test_out_of_memory_is_pytorchs_error_and_the_next_call_works():
    x, weight, bias, _ = layer(64, 64, 64, "cuda")
    vast = x[:1].expand(2**30, 64)
    for call in (
        partial(wg.linear, vast, weight.repeat(64, 1)),
        partial(packed_layer("int4_weight", 4096, 64, "cuda"), vast),
    ):
        with pytest.raises(torch.OutOfMemoryError):
            call()
        assert_linear(wg.linear(x, weight, bias), x, weight, bias)

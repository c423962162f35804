"""What each process of test_distributed.py runs: `distributed_cases.py DEVICE BACKEND FOLDER`, under torchrun.

Each case compares a distributed model with one process's unconverted result, and its verdict goes to a file.
"""

import copy
import itertools
import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import MixtralConfig, MixtralForCausalLM
from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

import warpgemm as wg
from support.devices import prefer_our_products
from support.families import DECODER, build, forward
from support.oracle import gpu_kernels, our_ops, profiled, vendor_products
from support.packed import packed_block

close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-5)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(model, run, original, x, divides_batch):
    original.zero_grad()
    model.zero_grad()
    forward(original, x).sin().mean().backward()
    forward(run, x.chunk(dist.get_world_size())[dist.get_rank()] if divides_batch else x).sin().mean().backward()
    close([whole(p.grad) for p in model.parameters()], [p.grad for p in original.parameters()])


def llamas(mesh):
    original, x = build("llama", mesh.device_type)
    return copy.deepcopy(original), original, torch.cat([x, x[:1].flip(1)])


def ddp(mesh):
    model, original, x = llamas(mesh)
    wrapped = nn.parallel.DistributedDataParallel(wg.convert(model, force=True))
    assert_same_gradients(model, wrapped, original, x, divides_batch=True)
    assert our_ops(lambda: forward(wrapped, x))["gated_mlp"] == 2


def fused_loss(way, mesh, converts_first=True):
    model, original, x = llamas(mesh)
    run = wg.convert(model, fuse_loss=True) if converts_first else model
    if way == "ddp":
        run = nn.parallel.DistributedDataParallel(model, find_unused_parameters=not converts_first)
    else:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    wg.convert(model, fuse_loss=True)
    own = x.chunk(dist.get_world_size())[dist.get_rank()]
    for _ in range(2):
        original(x, labels=x).loss.backward()
        with profiled() as events:
            run(own, labels=own).loss.backward()
    close([whole(p.grad) for p in model.parameters()], [p.grad for p in original.parameters()])
    assert any(event.name == "warpgemm::linear_cross_entropy" for event in events)
    assert "the output layer and cross entropy" in wg.report(model)


class Stack(nn.Sequential):
    def forward(self, x):  # inside DDP, Dynamo compiles none of torch.nn's own code
        for block in self:
            x = block(x) * 2
        return x


def ddp_compiled_at_changing_lengths(converts, mesh):
    """The weights fill several buckets, so Dynamo cuts the graph."""
    blocks = [nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)) for _ in range(3)]
    original = Stack(*blocks).to(mesh.device_type)
    model = wg.convert(copy.deepcopy(original), force=True) if converts else copy.deepcopy(original)
    wrapped = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2)
    torch.compiler.reset()
    compiled = torch.compile(wrapped, backend="aot_eager" if converts else "warpgemm", dynamic=True)
    for call, length in enumerate([40, 17, 33]):
        x = torch.randn(6, length, 512, device=mesh.device_type)
        with torch.compiler.set_stance("fail_on_recompile" if call > 0 else "default"), profiled() as events:
            assert_same_gradients(model, compiled, original, x, divides_batch=True)
    assert any("Compiled" in event.name for event in events)
    is_ours = converts or mesh.device_type == "cpu"  # the backend leaves fp32 to cuBLAS
    assert any(event.name == "warpgemm::_gemm_saving" for event in events) == is_ours


def ddp_on_packed_layers(scheme, mesh, compiles=False):
    """Each rank starts with weights of its own, and calls the model twice before one backward pass."""
    torch.manual_seed(dist.get_rank())
    model = packed_block(scheme, device=mesh.device_type)
    torch.manual_seed(0)
    original, x = packed_block(scheme, device=mesh.device_type), torch.randn(2, 4, 64, device=mesh.device_type)
    wrapped = nn.parallel.DistributedDataParallel(model)
    torch.compiler.reset()
    for run in (torch.compile(wrapped, backend="aot_eager") if compiles else wrapped, original):
        (run(x[0]).sin().sum() + run(x[1]).sin().sum()).backward()
    close([p.grad for p in model.parameters()], [p.grad for p in original.parameters()])


def transformers_tensor_parallel(mesh):
    """Its plan replaces each layer's `forward` by a closure on the old one."""
    model, original, x = llamas(mesh)
    for layer in model.model.layers:
        for name, style in {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}.items():
            ALL_PARALLEL_STYLES[style].shard_param(module := getattr(layer.mlp, name), "weight", mesh)
            ALL_PARALLEL_STYLES[style].install_forward(module, mesh)
    wg.convert(model, force=True)
    assert_same_gradients(model, model, original, x, divides_batch=False)
    with torch.no_grad():
        assert our_ops(lambda: forward(model, x)) == {"linear": 9, "qkv_linear": 2, "add_rms_norm": 5}
        assert "7 fused, 9 converted" in wg.report(model)
        with wg.batch_invariant(), pytest.raises(ValueError, match="it is row-parallel"):
            forward(model, x)


def convert_and_shard(model, units, mesh, converts_first):
    if converts_first:
        wg.convert(model, force=True)
    for name, module in reversed(list(model.named_modules())):
        if name.endswith(units) or not name:
            fully_shard(module, mesh=mesh)
    if not converts_first:
        wg.convert(model, force=True)


def fsdp(units, fused_blocks, mesh, converts_first=True):
    model, original, x = llamas(mesh)
    convert_and_shard(model, units, mesh, converts_first)
    assert_same_gradients(model, model, original, x, divides_batch=True)
    with torch.no_grad():
        assert our_ops(lambda: forward(model, x))["gated_mlp"] == fused_blocks
        assert ("up_proj(x))" in wg.report(model)) == (fused_blocks > 0)
        wg.revert(model)
        assert our_ops(lambda: close(forward(model, x), forward(original, x))) == {}


def fsdp_on_experts(units, mesh, converts_first=True):
    original = MixtralForCausalLM(MixtralConfig(**DECODER, num_local_experts=4)).to(mesh.device_type).eval()
    model, x = copy.deepcopy(original), torch.randint(3, 200, (4, 9), device=mesh.device_type)
    convert_and_shard(model, units, mesh, converts_first)
    assert_same_gradients(model, model, original, x, divides_batch=True)
    with torch.no_grad():
        assert our_ops(lambda: forward(model, x))["moe"] == 2
    assert "experts of down(" in wg.report(model)


def tensor_parallel(mesh, converts_first=True, compiles=False):
    model, original, x = llamas(mesh)
    if converts_first:
        wg.convert(model, force=True)
    plan = {"*.[qkv]_proj": ColwiseParallel(), "*.[gu]*_proj": ColwiseParallel(), "*.[od]*_proj": RowwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    wg.convert(model, force=True)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiles else model
    assert_same_gradients(model, run, original, x, divides_batch=False)
    with profiled() as events:
        forward(run, x).sum().backward()
    if mesh.device_type == "cuda":
        assert sum("warpgemm::mainloop::" in name for name in gpu_kernels(events)) == 3 * 15
        assert [name for name in vendor_products(events) if name.startswith("aten::")] == []
    else:  # on the CPU our ops call ATen's
        calls = [event for event in events if event.name in ("aten::mm", "aten::addmm")]
        assert len(calls) == 3 * 15
        assert all(is_within(event, "warpgemm::_gemm") for event in calls)


def is_within(event, name):
    return event is not None and (event.name.startswith(name) or is_within(event.cpu_parent, name))


def row_parallel_epilogue_applies_once_after_one_reduction(mesh):
    x, w, b, r = (torch.randn(shape, device=mesh.device_type) for shape in [(6, 8), (4, 8), (4,), (6, 4)])
    placed = [
        distribute_tensor(t, mesh, [p]) for t, p in zip((x, w, b, r), [Shard(1)] * 2 + [Replicate()] * 2, strict=True)
    ]
    with CommDebugMode() as communication:
        y = wg.linear(*placed[:3], activation="relu", residual=placed[3])
    assert communication.get_total_counts() == (1 if mesh.size() > 1 else 0)
    close(y.full_tensor(), F.relu(F.linear(x, w, b)) + r)
    assert "subclasses" not in wg.explain(*placed[:3], activation="relu").reason
    with wg.batch_invariant(), pytest.raises(RuntimeError, match="cannot be kept for DTensors"):
        wg.gemm(placed[0], placed[1].T)


def ops_take_any_placements(mesh):
    ops = torch.ops.warpgemm
    shapes = [(4, 6, 8), (10, 8), (8, 10), (10,), (4, 6, 8)]
    functions = [
        lambda x, w, v, b, r: ops.linear(x, w, b),
        lambda x, w, v, b, r: ops.linear(x, w, b, activation="gelu"),
        lambda x, w, v, b, r: ops.linear(x, w[:8], None, r),
        lambda x, w, v, b, r: ops.gemm(x, v[:, :8], r, beta=2.0),
        lambda x, w, v, b, r: ops.mlp(x, w, v, b, None, r),
        lambda x, w, v, b, r: ops.gated_mlp(x, w, w * 2, v, b, None, None, x),
        lambda x, w, v, b, r: wg.gated_mlp(x, w, w * 2, v, None, b, residual=r),
    ]
    for of_x, of_w in itertools.product([Replicate(), Shard(0), Shard(2)], [Replicate(), Shard(0), Shard(1)]):
        operands = [
            torch.randn(shape, device=mesh.device_type, dtype=torch.float64).requires_grad_() for shape in shapes
        ]
        placements = [of_x, of_w, of_w, Replicate(), of_x]
        placed = [
            distribute_tensor(t.detach(), mesh, [p]).requires_grad_() for t, p in zip(operands, placements, strict=True)
        ]
        for function in functions:
            results = []
            for tensors in (placed, operands):
                y = whole(function(*tensors))
                gradients = torch.autograd.grad(y.sin().sum(), tensors, allow_unused=True)
                results.append([y, *map(whole, gradients)])
            close(*results)


CASES = {
    **{
        f"a fused loss under {way}, converted {'before' if first else 'after'}": partial(
            fused_loss, way, converts_first=first
        )
        for way, first in itertools.product(("ddp", "fsdp"), (True, False))
    },
    "ddp": ddp,
    "ddp, compiled, at changing lengths": partial(ddp_compiled_at_changing_lengths, True),
    "ddp on our backend, at changing lengths": partial(ddp_compiled_at_changing_lengths, False),
    "ddp on quantized layers": partial(ddp_on_packed_layers, "int4_weight"),
    "ddp on sparse layers": partial(ddp_on_packed_layers, "sparse"),
    "ddp on packed layers, compiled": partial(ddp_on_packed_layers, "int8_weight", compiles=True),
    "transformers' tensor-parallel plan, before convert": transformers_tensor_parallel,
    "fsdp on layers": partial(fsdp, (".0", ".1"), 2),
    "fsdp on blocks": partial(fsdp, "mlp", 2),
    "fsdp on blocks, before convert": partial(fsdp, "mlp", 2, converts_first=False),
    "fsdp on a block's child": partial(fsdp, "up_proj", 0),
    "fsdp on a block's child, before convert": partial(fsdp, "up_proj", 0, converts_first=False),
    "fsdp on layers with experts": partial(fsdp_on_experts, (".0", ".1")),
    "fsdp on experts, before convert": partial(fsdp_on_experts, "experts", converts_first=False),
    "tensor parallel": tensor_parallel,
    "tensor parallel, before convert": partial(tensor_parallel, converts_first=False),
    "tensor parallel, compiled": partial(tensor_parallel, compiles=True),
    "a row-parallel epilogue": row_parallel_epilogue_applies_once_after_one_reduction,
    "any placements": ops_take_any_placements,
}

if __name__ == "__main__":
    device, backend, folder = sys.argv[1:]
    if device == "cuda":
        torch.cuda.set_device(0)
        prefer_our_products()
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    mesh, verdicts = init_device_mesh(device, (dist.get_world_size(),)), {}
    for name, case in CASES.items():
        torch.manual_seed(0)
        try:
            case(mesh)
            verdicts[name] = "passed"
        except Exception:
            verdicts[name] = traceback.format_exc()
        (Path(folder) / f"{dist.get_rank()}.json").write_text(json.dumps(verdicts))
    dist.destroy_process_group()

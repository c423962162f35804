"""What `SparseLinear` and `QuantizedLinear` share: results, gradients, PyTorch's machinery, and the stored format."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support.devices import kernel_capability
from support.oracle import (
    ACTIVATIONS,
    HALVES,
    among_nans,
    assert_within,
    gpu_kernels,
    profiled,
    randn,
    relative_error,
    restrided,
    vendor_products,
)
from support.packed import GROUPED, SCHEMES, exact_weight, expect_layer, in_random_order, packed_layer
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import warpgemm as wg

STORED = Path(__file__).parents[1] / "stored"
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def blank(scheme, n, k, **keywords):
    return (
        wg.SparseLinear(k, n, **keywords) if scheme == "sparse" else wg.QuantizedLinear(k, n, scheme=scheme, **keywords)
    )


def dense_of(layer):
    return wg.decompress(layer.weight) if isinstance(layer, wg.SparseLinear) else layer.dequantize()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@each_scheme
def test_any_size_matches_float64_on_the_stored_numbers(device, scheme, dtype):
    for m, n, k in [
        ((1,), 1, 1),
        ((1,), 768, 300),
        ((2, 35), 131, 77),
        ((), 8, 64),
        ((300,), 520, 264),
        ((0,), 5, 8),
        ((5,), 0, 8),
        ((5,), 8, 0),
    ]:
        layer, x, residual = (
            packed_layer(scheme, n, k, device, dtype),
            *(randn(*m, size, device=device, dtype=dtype) for size in (k, n)),
        )
        torch.testing.assert_close(
            dense_of(layer), exact_weight(layer).to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-7
        )
        assert_within(layer(among_nans(x, offset=1)), expect_layer(layer, x))
        assert torch.equal(F.linear(x, layer.weight, layer.bias), layer(x))
        y = wg.linear(x, layer.weight, layer.bias, activation="gelu", residual=residual)
        assert_within(y, expect_layer(layer, x, activation="gelu", residual=residual))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@each_scheme
def test_nan_infinities_and_large_values_pass_as_in_pytorch(device, scheme, activation):
    bias = torch.tensor([torch.nan, torch.inf, -torch.inf, 1e4, -1e4, 0, 1e30, -1e30], device=device).bfloat16()
    y = wg.linear(bias.new_zeros(3, 64), packed_layer(scheme, 8, 64, device).weight, bias, activation=activation)
    expected = ACTIVATIONS[activation](bias.float().expand(3, -1).contiguous()).bfloat16()
    torch.testing.assert_close(y, expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("size", [(1, 64, 64), (64, 1, 64), (64, 64, 1)])
@each_scheme
def test_a_dimension_of_size_one_may_have_any_stride(device, scheme, size):
    m, n, k = size
    layer = packed_layer(scheme, n, k, device)
    x, residual = (restrided(randn(m, width, device=device), 2**20 + 1) for width in (k, n))
    assert_within(wg.linear(x, layer.weight, layer.bias, residual=residual), expect_layer(layer, x, residual=residual))


@pytest.mark.parametrize(
    "use",
    [torch.sum, lambda y: y[1:, 3::2].sum(), lambda y: y.add_(1).sum(), lambda y: y.relu_().sum()],
    ids=["sum", "slice", "add_", "relu_"],
)
@each_scheme
def test_what_models_do_with_the_output(device, scheme, use):
    layer, x = packed_layer(scheme, 24, 40, device).eval(), randn(5, 40, device=device).requires_grad_()
    use(layer(x)).backward()
    y = layer(x).detach().requires_grad_()
    use(y.clone()).backward()
    assert relative_error(x.grad, y.grad.double() @ exact_weight(layer)) < 0.006


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@each_scheme
def test_gradients_are_those_of_the_dense_layer(device, scheme, dtype):
    layer = packed_layer(scheme, 200, 135, device, dtype)
    x, residual, incoming = (randn(70, size, device=device, dtype=dtype).requires_grad_() for size in (135, 200, 200))
    with profiled() as events:
        y = wg.linear(x, layer.weight, layer.bias, activation="gelu", residual=residual)
        ours = torch.autograd.grad(y, (x, layer.bias, residual), incoming)
    total = expect_layer(layer, x)[0].requires_grad_()
    (of_total,) = torch.autograd.grad(F.gelu(total), total, incoming.double())
    for actual, exact in zip(ours, (of_total @ exact_weight(layer), of_total.sum(0), incoming), strict=True):
        assert relative_error(actual, exact) < (0.006 if dtype == torch.bfloat16 else 2e-4)
    assert device == "cpu" or not vendor_products(events)


@each_scheme
def test_torch_func_and_autocast(device, scheme):
    layer, x = packed_layer(scheme, 24, 40, device, torch.float32), torch.randn(3, 5, 40, device=device)
    weight = exact_weight(layer).float()
    torch.testing.assert_close(torch.vmap(layer)(x), layer(x), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(x), weight.sum(0).expand_as(x))
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (x,))[1], x @ weight.T)
    with torch.autocast(device, torch.bfloat16):
        y, promoted = layer(x.requires_grad_()), wg.linear(x, layer.weight, layer.bias, residual=x[..., :24])
    y.sum().backward()
    assert (y.dtype, promoted.dtype, x.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert relative_error(y, layer(x)) < 0.02


@each_scheme
def test_a_row_has_the_same_bits_in_any_batch(device, scheme):
    rows, n, k = (3000, 1024, 4096) if device == "cuda" else (20, 40, 300)
    layer, x = packed_layer(scheme, n, k, device), randn(rows, k, device=device)
    with wg.batch_invariant():
        whole = wg.linear(x, layer.weight, layer.bias, activation="gelu")
        for count in (1, 16, 64, 200):
            assert torch.equal(
                wg.linear(x[3 : 3 + count], layer.weight, layer.bias, activation="gelu"), whole[3 : 3 + count]
            )


@each_scheme
def test_the_ops_keep_pytorchs_contract(device, scheme):
    layer, x = packed_layer(scheme, 24, 40, device), among_nans(randn(5, 40, device=device), transposed=True)
    weight, ops = layer.weight, torch.ops.warpgemm
    checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_schema"] * ("fp8" not in scheme)  # which does arithmetic on every tensor that it sees
    tensors = (x.requires_grad_(), weight.values, weight.metadata, layer.bias, None)
    torch.library.opcheck(ops._packed_linear.default, (*tensors, *weight._arguments(), "gelu"), test_utils=checks)
    if scheme == "int8":
        torch.library.opcheck(ops.quantize_rows.default, (x, torch.int8))
        (a, a_scale), scale = wg.quantize_rows(x, torch.int8), torch.rand(24, 1, device=device)
        torch.library.opcheck(
            ops.scaled_linear.default, (a, weight.values, a_scale, scale, layer.bias), {"out_dtype": x.dtype}
        )
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 5 * 24 * 40


@each_scheme
def test_the_private_op_refuses_each_wrong_argument_and_keeps_its_tensors(device, scheme):
    weight, x = packed_layer(scheme, 24, 40, device).weight, randn(5, 40, device=device)
    values = weight.values.view(torch.float8_e4m3fn) if "fp8" in scheme else weight.values.detach()
    metadata = weight.metadata if scheme in ("sparse", *GROUPED) else weight.metadata.view(torch.float32)
    right = [x, values, metadata, *weight._arguments()[1:], None, None, None, None, 0, 15, False, -1]
    wrong = [x.int(), values[:, 1:], metadata[..., 1:], 9, 7, x[:, :1].float(), x, x, x, 99, 4, None, 3]
    torch.ops.warpgemm._packed(*right)
    counts = [tensor._use_count() for tensor in right[:3]]
    for place, argument in enumerate(wrong):
        if argument is not None:
            with pytest.raises((ValueError, TypeError), match="warpgemm"):
                torch.ops.warpgemm._packed(*right[:place], argument, *right[place + 1 :])
    assert [tensor._use_count() for tensor in right[:3]] == counts


def every_scheme(device):
    layers = [packed_layer(scheme, 80, 80, device) for scheme in SCHEMES]
    return wg.convert(nn.Sequential(*(part for layer in layers for part in (layer, nn.GELU()))), force=True)


def test_inductor_compiles_one_graph_for_every_batch_and_trains(device):
    torch.compiler.reset()
    model = every_scheme(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for call, rows in enumerate((5, 33)):
        x = randn(rows, 80, device=device).requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if call else "default"):
            results = [
                (y := run(x), torch.autograd.grad(y.sum(), (x, *model.parameters()))) for run in (compiled, model)
            ]
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_saves_and_loads(device, strict):
    model, x = every_scheme(device), randn(9, 80, device=device)
    program = torch.export.export(model, (x[:4],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict)
    for each in (program, program.run_decompositions()):
        torch.export.save(each, file := io.BytesIO())
        assert torch.equal(torch.export.load(file).module()(x), model(x))


@pytest.mark.gpu
@pytest.mark.ampere
def test_a_cuda_graph_sees_new_inputs_and_weights():
    model, other, x = every_scheme("cuda"), every_scheme("cuda"), randn(9, 80, device="cuda")
    with torch.no_grad(), profiled() as events:
        model(x)
    if kernel_capability() == (9, 0):  # which has a kernel for every scheme
        assert len(gpu_kernels(events)) == 7 + 3  # each activation is fused; three inputs are quantized
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = model(x)
    model.load_state_dict(other.state_dict())
    x.normal_()
    graph.replay()
    assert torch.equal(y, other(x))


@each_scheme
def test_copies_casts_and_moves_keep_the_bits(device, scheme):
    layer, x = packed_layer(scheme, 9, 70, device), randn(4, 70, device=device)
    expected, state = layer(x), copy.deepcopy(layer.state_dict())
    for other in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        layer.float().cpu().to(device, torch.bfloat16),
    ):
        torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(other(x), expected)
    without_bias = packed_layer(scheme, 9, 70, device, bias=False).half()
    assert without_bias.weight.dtype == without_bias(x.half()).dtype == torch.half


@pytest.mark.gpu
@each_scheme
def test_a_layer_holds_only_its_packed_weight_and_frees_it_when_moved(scheme):
    before = torch.cuda.memory_allocated()
    layer = packed_layer(scheme, 1024, 1024, "cuda", bias=False)
    assert torch.cuda.memory_allocated() - before <= (0.27 if scheme == "int4_weight" else 0.57) * 2 * 1024**2
    layer.cpu()
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("assign", [False, True])
@each_scheme
def test_safetensors_load_into_a_layer_from_the_meta_device(device, scheme, assign):
    layer, x = packed_layer(scheme, 9, 70, device), randn(4, 70, device=device)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    other = blank(scheme, 9, 70, device="meta", dtype=torch.bfloat16)
    (other if assign else other.to_empty(device=device)).load_state_dict(state, assign=assign)
    assert torch.equal(other.to(device)(x), layer(x))
    assert not blank(scheme, 9, 70, device=device)(x.float()).any()


def damaged(metadata):
    metadata = metadata.clone()
    metadata[0 if metadata.numel() == 1 else (0, 5) if metadata.dim() > 1 else 5] = (
        0 if metadata.dtype == torch.uint8 else 0x7FC00000
    )
    return metadata


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("format", lambda tensor: tensor * 0 + 3, "format version 3, but this release reads only 1 to 2"),
        ("format", lambda tensor: tensor - (torch.arange(len(tensor)) == 3).long(), r"stored as \w+ of \[9, 69\]"),
        ("format", lambda tensor: None, "its weight_format is missing"),
        ("metadata", damaged, "metadata is damaged at row {row}"),
        ("metadata", lambda tensor: tensor.half(), "its weight_metadata is torch.float16"),
        ("values", lambda tensor: tensor[1:], r"its weight_values is \S+ \[8, "),
    ],
)
@each_scheme
def test_damage_is_named_and_nothing_of_the_layer_is_loaded(scheme, name, change, message):
    model, state = nn.Sequential(blank(scheme, 9, 70)), nn.Sequential(packed_layer(scheme, 9, 70, "cpu")).state_dict()
    state[f"0.weight_{name}"] = change(state[f"0.weight_{name}"])
    message = message.format(row=0 if scheme == "fp8_block" else 5)
    with pytest.raises(RuntimeError, match=rf"0\.weight was not loaded: .*{message}"):
        model.load_state_dict(state, strict=False)
    assert not model(torch.ones(70)).any()


@each_scheme
def test_a_damaged_pickle_is_refused(scheme):
    layer = packed_layer(scheme, 9, 70, "cpu")
    layer.weight_metadata = damaged(layer.weight_metadata)
    with pytest.raises(ValueError, match=f"metadata is damaged at row {0 if scheme == 'fp8_block' else 5}"):
        pickle.loads(pickle.dumps(layer))


def test_a_damaged_or_missing_order_is_refused():
    state, layer = in_random_order(packed_layer("int4_weight", 9, 70, "cpu")).state_dict(), blank("int4_weight", 9, 70)
    for order, message in [
        (None, "is missing"),
        (state["weight_order"].clamp(min=1), "does not name each column once"),
    ]:
        with pytest.raises(RuntimeError, match=f"its weight_order {message}"):
            layer.load_state_dict({**state, "weight_order": order}, strict=False)
        assert layer.weight._order is None


@pytest.mark.parametrize(
    ("name", "scheme"), [("blocks", "fp8_block"), ("groups", "int8_grouped_weight"), ("ordered", "int4_weight")]
)
@pytest.mark.stored
def test_files_of_format_2_open(device, name, scheme):
    stored = safetensors.torch.load_file(STORED / "packed_v2.safetensors", device=device)
    layer = blank(scheme, 5, 150, device=device)
    keys = [key for key in stored if key.startswith((f"{name}.weight", f"{name}.bias"))]
    layer.load_state_dict({key.removeprefix(f"{name}."): stored[key] for key in keys})
    for one in (layer, torch.load(STORED / "packed_v2.pt", map_location=device, weights_only=False)[name]):
        assert one.weight_format[0] == 2
        assert torch.equal(dense_of(one), stored[f"{name}.dense"])
        torch.testing.assert_close(one(stored["x"]), stored[f"{name}.y"], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("scheme", SCHEMES[:5])
@pytest.mark.stored
def test_files_of_format_1_open(device, scheme):
    """They are never made anew: a later release reads them as they are."""
    stored = safetensors.torch.load_file(STORED / "packed_v1.safetensors", device=device)
    layer = blank(scheme, 5, 150, device=device)
    layer.load_state_dict({name: stored[f"{scheme}.{name}"] for name in layer.state_dict()})
    pickled = torch.load(STORED / "packed_v1.pt", map_location=device, weights_only=False)
    for one in (layer, pickled[scheme]):
        assert torch.equal(dense_of(one), stored[f"{scheme}.dense"])
        torch.testing.assert_close(one(stored["x"]), stored[f"{scheme}.y"], rtol=1e-3, atol=1e-3)
    assert torch.equal(wg.decompress(pickled["weight"]), stored["sparse.dense"])


@each_scheme
def test_a_dense_checkpoint_is_not_dropped_in_silence(scheme):
    with pytest.raises(RuntimeError, match="weight was not loaded: it is stored dense"):
        blank(scheme, 9, 70).load_state_dict(nn.Linear(70, 9).state_dict(), strict=False)


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: setattr(layer.weight, "requires_grad", False),
        lambda layer: setattr(layer.weight, "grad", None),
        lambda layer: setattr(layer.weight, "data", torch.ones(8, 8)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 8))),
        lambda layer: layer.weight.size(),
        lambda layer: layer.weight @ torch.ones(8),
        lambda layer: torch.matmul(torch.ones(8), layer.weight),
        lambda layer: F.linear(layer.weight, torch.ones(8, 8)),
    ],
)
@pytest.mark.parametrize("scheme", ["sparse", "int8"])
def test_a_use_of_the_weight_as_a_tensor_raises_and_says_what_to_do(scheme, use):
    with pytest.raises((AttributeError, TypeError), match=r"is no tensor.*warpgemm\.revert"):
        use(blank(scheme, 8, 8))


@each_scheme
def test_type_casts_only_the_floats(scheme):
    layer = packed_layer(scheme, 9, 70, "cpu")
    expected = copy.deepcopy(layer).half().state_dict()
    torch.testing.assert_close(layer.type(torch.half).state_dict(), expected, rtol=0, atol=0)

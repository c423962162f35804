"""`convert(model, sparse=True)` and `convert(model, quantize=...)`."""

import copy
import statistics

import pytest
import torch
from support.families import build, forward, step
from support.oracle import profiled, relative_error
from support.packed import QUANTIZED, SCHEMES, packing
from support.workflows import adapt, assert_same_step
from torch import nn

import warpgemm as wg

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def pruned(family, device="cpu", dtype=torch.float32):
    model, x = build(family, device, dtype)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
                weight.copy_(wg.prune(weight))
    return model, x


def packed_layers(model):
    return [name for name, module in model.named_modules() if isinstance(module, (wg.SparseLinear, wg.QuantizedLinear))]


@pytest.mark.parametrize(
    ("family", "count"), [("llama", 15), ("phi3", 9), ("gpt2", 8), ("bert", 13), ("flan-t5", 18), ("timm", 9)]
)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_is_packed_fused_and_reverted(device, family, count, scheme):
    original, x = pruned(family, device, torch.half if device == "cuda" else torch.float32)
    model = wg.convert(copy.deepcopy(original), **packing(scheme))
    assert len(packed_layers(model)) == count
    report = wg.report(model)
    assert ("2:4 sparse" if scheme == "sparse" else f"quantized to {scheme}") in report
    assert f" {count + report.count('nothing to fuse; dense')} converted" in report
    of_inputs = {"fp8": 0.15, "fp8_block": 0.15, "int8": 0.04}
    y, noise = forward(model, x), 0.005 if device == "cuda" else 1e-5
    assert relative_error(y, forward(original, x)) < {**of_inputs, "sparse": noise, "int4_weight": 0.3}.get(
        scheme, 0.04
    )
    assert relative_error(forward(copy.deepcopy(wg.convert(model, **packing(scheme))), x), y) < noise

    wg.revert(model)
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert list(model.state_dict()) == list(original.state_dict())
    assert relative_error(forward(model, x), y) < of_inputs.get(scheme, noise)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_blocks_activation_and_residual_are_in_the_products(scheme):
    model, x = pruned("bert")
    wg.convert(model, **packing(scheme))
    with profiled() as events:
        forward(model.bert, x)
    assert all(event.cpu_parent.name.startswith("warpgemm::") for event in events if event.name == "aten::gelu")
    assert "+ residual" in wg.report(model)


def test_a_weight_that_is_not_sparse_is_named_and_nothing_changes():
    model, _ = pruned("llama")
    with torch.no_grad():
        model.lm_head.weight[7, 12:15] = 1
    before = [type(module) for module in model.modules()], list(model.parameters())
    with pytest.raises(ValueError, match="convert: lm_head: weight is not 2:4 sparse: at row 7, column 12"):
        wg.convert(model, sparse=True)
    assert ([type(module) for module in model.modules()], list(model.parameters())) == before
    assert len(packed_layers(wg.convert(model, sparse=True, filter=lambda module, name: name != "lm_head"))) == 14


def test_a_tied_weight_stays_dense_and_the_report_says_so():
    model = wg.convert(build("gpt2")[0], quantize="int8")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert "dense, since its weight is tied to another module's" in wg.report(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"quantize": "int3"}, ValueError, "scheme 'int3' is unknown"),
        ({"quantize": "int8", "sparse": True}, ValueError, "not both"),
        ({"sparse": "2:4"}, TypeError, "sparse must be True or False"),
        ({"quantize": "int8"}, ValueError, "1: its weight is not a plain parameter"),
    ],
)
def test_bad_requests_are_named(options, error, message):
    model = nn.Sequential(nn.Linear(8, 8), nn.utils.spectral_norm(nn.Linear(8, 8)))
    with pytest.raises(error, match=message):
        wg.convert(model, **options)
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("converts_first", [False, True])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_lora_trains_through_frozen_packed_layers(device, scheme, converts_first):
    model, x = pruned("llama", device)
    dense = adapt(wg.revert(wg.convert(copy.deepcopy(model), **packing(scheme))))
    options = {"force": True, **packing(scheme)}
    ours = adapt(wg.convert(model, **options)) if converts_first else wg.convert(adapt(model), **options)
    assert len(packed_layers(ours)) == 15
    if scheme in ("fp8", "fp8_block", "int8"):
        results, expected = step(ours, x), step(dense, x)
        assert results.keys() == expected.keys()
        errors = [relative_error(results[name], want) for name, want in expected.items()]  # of rounding the inputs
        assert statistics.median(errors) < (0.25 if "fp8" in scheme else 0.06)
    else:
        assert_same_step(step(ours, x), step(dense, x), 1e-4)
    with pytest.raises(AttributeError, match=r"warpgemm\.revert makes its layer dense"):
        ours.merge_and_unload()
    assert relative_error(forward(wg.revert(ours).merge_and_unload(), x), forward(dense, x)) < 1e-4


def test_fine_tuning_follows_a_dense_layer_under_the_same_mask(device):
    dense = nn.Linear(70, 9, device=device)
    ours, x = wg.SparseLinear.from_linear(dense, prune=True), torch.randn(32, 70, device=device)
    mask = wg.decompress(ours.weight) != 0
    dense.weight.data *= mask
    dense.weight.register_hook(lambda gradient: gradient * mask)
    for layer in (ours, dense):
        optimizer = torch.optim.AdamW(layer.parameters(), lr=0.01)
        for _ in range(10):
            optimizer.zero_grad()
            (layer(x) - 1).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(wg.decompress(ours.weight), dense.weight)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_loads_from_the_meta_device_with_no_dense_weight(device, scheme):
    model, x = pruned("sequential", device, torch.bfloat16)
    wg.convert(model, **packing(scheme))
    with torch.device("meta"):
        other = wg.convert(build("sequential", "meta", torch.bfloat16)[0], **packing(scheme))
    assert all(tensor.is_meta for tensor in other.state_dict().values())
    other.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(other(x), model(x))


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_t5s_fp32_layer_still_gets_fp32(scheme):
    model, x = build("flan-t5", dtype=torch.half)
    layer = model.encoder.block[0].layer[1].DenseReluDense.wo.float()
    dtypes = []
    layer.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
    forward(wg.convert(model, quantize=scheme), x)
    assert dtypes == [layer.weight.dtype] == [torch.float32]


def test_a_bf16_state_runs_in_bf16_though_the_meta_model_was_fp32():
    stored = wg.convert(nn.Linear(8, 8, bias=False).bfloat16(), quantize="int4_weight")
    loaded = wg.convert(nn.Linear(8, 8, bias=False, device="meta"), quantize="int4_weight")
    loaded.load_state_dict(stored.state_dict(), assign=True)
    torch.testing.assert_close(loaded(x := torch.ones(8).bfloat16()), stored(x))


def test_an_encoder_layers_fast_path_does_not_pass_a_packed_layer_over():
    layer, x = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), torch.randn(2, 5, 64)
    wg.convert(layer, quantize="int4_weight")
    with torch.no_grad():
        torch.testing.assert_close(layer(x), wg.revert(copy.deepcopy(layer))(x))


def test_an_adapter_on_a_packed_conv1d_merges_the_right_way_round():
    model, x = build("gpt2")
    model = adapt(wg.convert(model, quantize="int8_weight"), ["attn.c_proj", "c_fc"]).eval()
    y = forward(model, x)
    assert relative_error(forward(wg.revert(model).merge_and_unload(), x), y) < 1e-4


@pytest.mark.parametrize("trains", [False, True])
def test_revert_keeps_a_sparse_weight_frozen_or_training(trains):
    model = wg.convert(pruned("sequential")[0].requires_grad_(not trains), sparse=True).requires_grad_(trains)
    assert {parameter.requires_grad for parameter in wg.revert(model).parameters()} == {trains}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_model_converted_in_inference_mode_still_trains_and_loads(scheme):
    model, x = pruned("sequential")
    for change in (lambda: wg.convert(model, **packing(scheme)).cpu(), lambda: wg.revert(model)):
        with torch.inference_mode():
            change()
        model(x.requires_grad_()).sum().backward()
        model.load_state_dict(model.state_dict())
    with torch.inference_mode():  # and one that was made there is converted
        wg.convert(pruned("sequential")[0], **packing(scheme))(x)


def test_the_report_says_that_a_quantized_head_cannot_train():
    model = adapt(wg.convert(build("llama")[0], quantize="int8"), ["q_proj"], modules_to_save=["lm_head"])
    assert "quantized to int8; its weight cannot train, though it is part of an adapter" in wg.report(model)

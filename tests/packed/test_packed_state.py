"""Packed layers under tools that average, save, wrap or adapt a whole model."""

import copy
import io
import subprocess
import sys
import types

import accelerate
import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support.families import build, forward
from support.oracle import relative_error
from support.packed import QUANTIZED, SCHEMES, packed_block
from support.workflows import pretrained
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.optim import swa_utils

import warpgemm as wg

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def torchs_average(model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True)
    average.update = average.update_parameters
    return average


AVERAGES = [ModelEmaV2, ModelEmaV3, torchs_average]


@pytest.mark.parametrize("tool", AVERAGES)
@each_scheme
def test_a_moving_average_of_a_model_that_does_not_change_is_that_model(device, scheme, tool):
    model, x = packed_block(scheme, device=device), torch.randn(4, 64, device=device)
    average = tool(model)
    for _ in range(5):
        average.update(model)
    torch.testing.assert_close(average.module(x), model(x), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(list(average.module.buffers()), list(model.buffers()), rtol=0, atol=0)
    packed_block(scheme, device=device).load_state_dict(average.module.state_dict())


@each_scheme
def test_a_moving_average_of_different_weights_raises_and_leaves_them_whole(scheme):
    average = ModelEmaV2(packed_block(scheme), decay=0.5)
    before = copy.deepcopy(list(average.module.buffers()))
    with pytest.raises(ValueError, match="warpgemm: arithmetic has changed"):
        average.update(packed_block(scheme))
    torch.testing.assert_close(list(average.module.buffers()), before, rtol=0, atol=0)


def accumulated(tensors):
    total = tensors[0].clone()
    for tensor in tensors[1:]:
        total += tensor
    return total / len(tensors)


SOUPS = [
    lambda tensors: sum(tensors) / 3,
    lambda tensors: sum(tensor * (1 / 3) for tensor in tensors),
    lambda tensors: torch.stack([tensor.float() for tensor in tensors]).mean(0).to(tensors[0].dtype),
    lambda tensors: torch.lerp(tensors[0].double(), tensors[1].double(), 0.3).type_as(tensors[0]),
    accumulated,
    lambda tensors: (torch.zeros(tensors[0].shape).add_(tensors[0]).add_(tensors[1]) / 2).to(tensors[0].dtype),
]


@pytest.mark.parametrize("mix", SOUPS)
@each_scheme
def test_a_soup_loads_only_if_its_packed_weights_agree(scheme, mix):
    model, target, x = packed_block(scheme), packed_block(scheme), torch.randn(4, 64)

    def soup(*models):
        states = [one.state_dict() for one in models]
        return {key: mix([state[key] for state in states]) for key in states[0]}

    target.load_state_dict(soup(model, copy.deepcopy(model), model))
    torch.testing.assert_close(target(x), model(x), rtol=1e-3, atol=1e-3)
    with pytest.raises(RuntimeError, match="can be averaged only if they are identical"):
        target.load_state_dict(soup(model, packed_block(scheme), model))
    torch.testing.assert_close(target(x), model(x), rtol=1e-3, atol=1e-3)


def test_arithmetic_in_place_is_refused():
    first, second = (packed_block("int8")[0].state_dict()["weight_values"] for _ in range(2))
    before = first.clone()
    with pytest.raises(TypeError, match="warpgemm: add_ would damage"):
        first.add_(second)
    assert torch.equal(first, before)


@each_scheme
def test_a_saved_state_holds_plain_tensors(scheme):
    torch.save(packed_block(scheme).state_dict(), file := io.BytesIO())
    assert b"warpgemm" not in file.getvalue()
    file.seek(0)
    assert {type(tensor) for tensor in torch.load(file).values()} == {torch.Tensor}


@each_scheme
def test_loading_between_forward_and_backward_is_noticed(scheme):
    model = packed_block(scheme)
    y = model(torch.randn(4, 64, requires_grad=True))
    model.load_state_dict(packed_block(scheme).state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def load_by_hand(folder, **options):
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    model.tie_weights()
    state = safetensors.torch.load_file(folder / "model.safetensors")
    wg.convert(model, **options).load_state_dict(state, strict=False, assign=True)
    model.tie_weights()
    return model.eval()


@pytest.mark.parametrize("name", ["llama", "gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_saved_model_also_loads_into_one_that_was_built_from_its_config(tmp_path, name):
    model = pretrained(transformers.AutoModelForCausalLM, name) if "/" in name else build(name)[0]
    x = torch.randint(3, 200, (2, 8))
    wg.convert(model, quantize="int8_weight").save_pretrained(tmp_path / "packed")
    assert torch.equal(forward(load_by_hand(tmp_path / "packed", quantize="int8_weight"), x), forward(model, x))

    wg.revert(model).save_pretrained(tmp_path / "dense")
    dense = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "dense")
    assert torch.equal(forward(dense, x), forward(model, x))


def test_the_weights_file_alone_is_refused(tmp_path):
    model = wg.convert(build("llama")[0], quantize="int8_weight")
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))


class OnTheHub(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)


def test_a_model_with_the_hubs_mixin_is_refused(tmp_path):
    wg.convert(OnTheHub(), quantize="int8").save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"size mismatch for layer\.weight"):
        OnTheHub.from_pretrained(tmp_path)


def test_the_refusal_needs_neither_convert_nor_warpgemm(tmp_path):
    model, _ = build("llama")
    model.lm_head = wg.SparseLinear.from_linear(model.lm_head, prune=True)
    model.save_pretrained(tmp_path)
    script = "import transformers; transformers.AutoModelForCausalLM.from_pretrained('.')"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "layers of warpgemm" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_peft_adapts_a_model_that_has_no_parameter(device, scheme, tmp_path):
    model = packed_block(scheme, bias=False, device=device, dtype=torch.bfloat16)
    config = peft.LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(model), config, autocast_adapter_dtype=False)
    assert {(one.device.type, one.dtype) for one in adapted.parameters()} == {(device, torch.bfloat16)}
    x = torch.randn(4, 64).to(device, torch.bfloat16)
    adapted(x).sum().backward()
    assert all(one.grad.any() for one in adapted.parameters())
    adapted.save_pretrained(tmp_path)
    assert torch.equal(peft.PeftModel.from_pretrained(model, tmp_path, autocast_adapter_dtype=False)(x), adapted(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_hands_nested_tensors_to_a_packed_layer(device):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True), 2).to(device).eval()
    wg.convert(encoder, quantize="int8_weight", filter=lambda module, name: name.startswith("layers.1"))
    x, padding = torch.randn(3, 6, 64, device=device), (torch.arange(6) >= torch.tensor([[6], [2], [4]])).to(device)
    ours, dense = (one(x, src_key_padding_mask=padding) for one in (encoder, wg.revert(copy.deepcopy(encoder))))
    torch.testing.assert_close(ours, dense, rtol=1e-4, atol=1e-4)


@each_scheme
def test_a_jagged_input_has_the_values_and_gradients_of_its_rows(device, scheme):
    model, rows = packed_block(scheme, device=device), torch.randn(7, 64, device=device, requires_grad=True)
    y = model(torch.nested.nested_tensor_from_jagged(rows, torch.tensor([0, 2, 7], device=device))).values()
    torch.testing.assert_close(*((one, torch.autograd.grad(one.sum(), rows)) for one in (y, model(rows))))


@pytest.mark.parametrize("size", [1e-7, 1e-6, 1e-5, 1e-4])
def test_int4_is_as_accurate_on_tiny_fp16_weights(size):
    def error(scale):
        layer = nn.Linear(256, 256).half()
        layer.weight.data = (torch.randn(256, 256) * scale).half()
        return relative_error(wg.QuantizedLinear.from_linear(layer, "int4_weight").dequantize(), layer.weight.double())

    assert error(size) < 1.12 * error(1)


@pytest.mark.parametrize(
    "update",
    [
        lambda own, other: own.copy_(0.999 * own + 0.001 * other),
        lambda own, other: own.copy_((0.999 * own + 0.001 * other).to(own.dtype)),
        lambda own, other: own.copy_(torch.lerp(own.float(), other.float(), 0.3).to(own.dtype)),
        lambda own, other: own.data.copy_(0.3 * own.data + 0.7 * other.data),
        lambda own, other: setattr(own, "data", 0.3 * own.data + 0.7 * other.data),
        lambda own, other: own.__setitem__(..., 0.3 * own + 0.7 * other),
        lambda own, other: torch._foreach_copy_([own], [0.3 * own + 0.7 * other]),
    ],
)
@pytest.mark.parametrize("tensors", [nn.Module.buffers, lambda model: model.state_dict().values()])
@pytest.mark.parametrize("scheme", ["int4_weight", "fp8"])
def test_a_loop_over_a_models_tensors_keeps_equal_weights_and_refuses_others(scheme, tensors, update):
    model = packed_block(scheme, bias=False)
    average = copy.deepcopy(model)
    list(map(update, tensors(average), tensors(model)))
    with pytest.raises(ValueError, match="warpgemm: arithmetic has changed"):
        list(map(update, tensors(average), tensors(packed_block(scheme, bias=False))))
    assert all(map(torch.equal, average.buffers(), model.buffers()))


def test_the_tensors_still_print_and_make_parameters():
    layer = packed_block("int8")[0]
    assert f"{layer.state_dict()['weight_format'].float()[0]:.1f}" == "1.0"
    assert torch.equal(nn.Parameter(layer.weight_values, requires_grad=False), layer.weight_values)


@pytest.mark.parametrize("scheme", ["sparse", "int8"])
def test_tracers_take_the_layers_tensors(device, scheme):
    model, x = packed_block(scheme, device=device, dtype=torch.bfloat16), torch.randn(4, 64).to(device, torch.bfloat16)
    assert torch.equal(make_fx(model)(x)(x), model(x))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert model(mode.from_tensor(x)).shape == x.shape
    torch.compiler.reset()
    call = torch.compile(lambda state: torch.func.functional_call(model, state, x), backend="aot_eager", fullgraph=True)
    assert torch.equal(call(model.state_dict()), model(x))
    with torch.no_grad():
        graphed = torch.compile(model, mode="reduce-overhead", fullgraph=True)
        assert all(torch.equal(graphed(x), model(x)) for _ in range(3))


def test_a_wrapper_that_several_layers_share_serves_packed_and_dense_ones():
    model, x, original = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(4, 64), nn.Linear.forward

    def doubled(layer, x):
        return original(layer, x) * 2

    for layer in model:
        layer.forward = types.MethodType(doubled, layer)
    expected = model(x)
    wg.convert(model, quantize="int8_weight", filter=lambda module, name: name == "0")
    assert relative_error(model(x), expected.double()) < 0.02

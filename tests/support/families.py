"""Small models of each family that `convert` knows, and the blocks that it should find in them."""

from dataclasses import dataclass

import timm
import torch
import transformers as hf
from torch import nn

SIZES = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 16}
IMAGE = {**SIZES, "image_size": 32, "patch_size": 8}
T5 = {"d_model": 64, "d_ff": 160, "d_kv": 16, "num_layers": 1, "num_heads": 4, "vocab_size": 200, "use_cache": False}


@dataclass
class Family:
    build: object
    op: str  # that each of its two blocks runs
    activation: str
    input: str = "tokens"


def decoder(name):
    return lambda: getattr(hf, f"{name}ForCausalLM")(getattr(hf, f"{name}Config")(**DECODER))


def t5(kind):
    return lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, feed_forward_proj=kind, decoder_start_token_id=0))


def timm_vit(**keywords):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 4, "num_classes": 16}
    return lambda: timm.models.VisionTransformer(**sizes, **keywords)


def sequential():
    def run():
        return nn.Linear(64, 160), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(160, 64)

    return nn.Sequential(*run(), nn.LayerNorm(64), nn.Sequential(*run()))


FAMILIES = {
    "llama": Family(decoder("Llama"), "gated_mlp", "silu"),
    "mistral": Family(decoder("Mistral"), "gated_mlp", "silu"),
    "qwen2": Family(decoder("Qwen2"), "gated_mlp", "silu"),
    "qwen3": Family(decoder("Qwen3"), "gated_mlp", "silu"),
    "gemma": Family(decoder("Gemma"), "gated_mlp", "gelu_tanh"),
    "gemma2": Family(decoder("Gemma2"), "gated_mlp", "gelu_tanh"),
    "phi3": Family(decoder("Phi3"), "gated_mlp", "silu"),
    "gpt2": Family(
        lambda: hf.GPT2LMHeadModel(
            hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=200, bos_token_id=1, eos_token_id=2)
        ),
        "mlp",
        "gelu_tanh",
    ),
    "bert": Family(lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), "mlp", "gelu"),
    "distilbert": Family(
        lambda: hf.DistilBertModel(hf.DistilBertConfig(dim=64, hidden_dim=160, n_layers=2, n_heads=4, vocab_size=200)),
        "mlp",
        "gelu",
    ),
    "vit": Family(lambda: hf.ViTModel(hf.ViTConfig(**IMAGE)), "mlp", "gelu", "images"),
    "clip": Family(lambda: hf.CLIPVisionModel(hf.CLIPVisionConfig(**IMAGE)), "mlp", "quick_gelu", "images"),
    "t5": Family(t5("relu"), "mlp", "relu", "token pairs"),
    "flan-t5": Family(t5("gated-gelu"), "gated_mlp", "gelu_tanh", "token pairs"),
    "timm": Family(timm_vit(proj_drop_rate=0.1), "mlp", "gelu", "images"),
    "timm-swiglu": Family(
        timm_vit(mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU), "gated_mlp", "silu", "images"
    ),
    "sequential": Family(sequential, "mlp", "relu", "rows"),
}


def build(name, device="cpu", dtype=torch.float32):
    """The model in eval mode, with no bias left at zero, and its input."""
    family = FAMILIES[name]
    model = family.build().eval()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key.endswith("bias"):
                parameter.normal_(0, 0.1)
    if family.input.startswith("token"):
        x = torch.randint(3, 200, (3, 40), device=device)
    else:
        x = torch.randn((3, 3, 32, 32) if family.input == "images" else (3, 40, 64)).to(device, dtype)
    return model.to(device, dtype), x


def forward(model, x):
    is_pair = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    output = model(x, decoder_input_ids=x) if is_pair else model(x)
    return output if isinstance(output, torch.Tensor) else output[0]


def step(model, x, run=None):
    """The output and every gradient, under the same dropout masks each time. `run` stands in for the model's call."""
    torch.manual_seed(1)
    y = forward(model if run is None else run, x)
    incoming = torch.randn(y.shape, generator=torch.Generator().manual_seed(2)).to(y)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(y, list(trained.values()), incoming, materialize_grads=True)
    return {"output": y.detach(), **dict(zip(trained, gradients, strict=True))}

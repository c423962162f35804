"""Hugging Face models, converted, against their originals."""

import copy
import os

import pytest
import torch
import transformers
from oracle import gpu_kernels, profiled, relative_error
from torch import nn

import warpgemm as wg

# A folder may stand in for the hub, on a machine with no network.
MINILM = os.environ.get("WARPGEMM_TEST_MINILM", "sentence-transformers/all-MiniLM-L6-v2")
TINY = {
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 999,
}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 4, "num_key_value_heads": 8}


def build(family, device):
    """On a GPU, BERT-base and four layers of Llama-3.2-1B's width; on the CPU, miniatures."""
    with torch.device(device):
        if family == "bert":
            model = transformers.BertForMaskedLM(transformers.BertConfig(**(TINY if device == "cpu" else {})))
        else:
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**(TINY if device == "cpu" else LLAMA_1B)))
    tokens = torch.randint(model.config.vocab_size, (2, 32) if device == "cpu" else (4, 256), device=device)
    return model.bfloat16().eval(), tokens


def step(model, tokens):
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    return {"logits": output.logits, **{name: p.grad for name, p in model.named_parameters()}}


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_outputs_and_gradients_are_as_close_widen64_as_the_originals(device, family):
    original, tokens = build(family, device)
    converted, precise = wg.convert(copy.deepcopy(original), force=True), copy.deepcopy(original).double()
    assert not any(type(module) is nn.Linear for module in converted.modules())
    ours, theirs, exact = (step(model, tokens) for model in (converted, original, precise))
    for name, want in exact.items():
        if not name.endswith("key.bias"):  # softmax ignores it, so its gradient is rounding noise
            assert relative_error(ours[name], want) <= 1.25 * relative_error(theirs[name], want) + 1e-3, name


def kernels_under(event):
    return [kernel.name for kernel in event.kernels] + [name for e in event.cpu_children for name in kernels_under(e)]


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_linear_layers_run_only_our_kernels(family):
    model, tokens = build(family, "cuda")
    layers = [module for module in wg.convert(model).modules() if isinstance(module, nn.Linear)]
    for layer in layers:
        layer.forward = torch.profiler.record_function("a linear layer")(layer.forward)
    with profiled() as events:
        step(model, tokens)

    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    ours = [e for e in on_host if e.name == "a linear layer" or ("GemmFunction" in e.name and "evaluate" not in e.name)]
    kernels = [name for event in ours for name in kernels_under(event) if name != "a linear layer"]
    assert sum("Gemm" in name for name in gpu_kernels(events)) == 3 * len(layers)
    assert len(kernels) >= 3 * len(layers)  # the profiler lists a kernel twice as it loads it
    assert [name for name in kernels if "warpgemm::" not in name] == []
    assert not {"aten::linear", "aten::addmm", "aten::mm"} & {event.name for event in on_host}


def test_pretrained_minilm_gives_the_same_sentence_embeddings(device):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
        model = transformers.AutoModel.from_pretrained(MINILM, dtype=torch.bfloat16).to(device)
    except OSError as error:
        pytest.skip(f"cannot fetch {MINILM}: {error}")
    sentences = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose again in May."]
    batch = tokenizer(sentences, padding=True, return_tensors="pt").to(device)

    @torch.no_grad()
    def embed():
        return nn.functional.normalize((model(**batch)[0].float() * batch["attention_mask"][..., None]).sum(1))

    before = embed()
    wg.convert(model, force=True)
    after = embed()
    print("cosines", (before * after).sum(1).tolist())
    assert (before * after).sum(1).min() > 0.999
    assert after[0] @ after[1] > after[0] @ after[2] + 0.3

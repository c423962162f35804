"""Prints the perplexity of a pretrained language model, and the size of its layers' weights, in each scheme."""

import argparse
import copy
import math
import re
from pathlib import Path
from pydoc_data import topics

import torch
import transformers
from torch import Tensor, nn

import warpgemm as wg

SCHEMES = [(scheme, 128) for scheme in ("fp8", "fp8_block", "int8", "int8_weight", "int8_grouped_weight")]
SCHEMES += [("int4_weight", group) for group in (32, 64, 128)]
WINDOW = 512


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    """Of each window's tokens, given those before them in it."""
    return math.exp(sum(float(model(tokens[None], labels=tokens[None]).loss) for tokens in windows) / len(windows))


def bits_per_weight(model: nn.Module) -> float:
    """In the quantized layers, with their scales."""
    weights = [layer.weight for layer in model.modules() if isinstance(layer, wg.QuantizedLinear)]
    return 8 * sum(weight.nbytes for weight in weights) / sum(weight.shape.numel() for weight in weights)


def _language_reference() -> str:
    """Without its indents and rules, which a model predicts by chance."""
    return " ".join(word for topic in topics.topics.values() for word in topic.split() if re.search(r"\w", word))


def main() -> None:
    """In bf16 on a GPU, and else in fp32."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("model", help="a Hugging Face causal language model, by name or folder")
    parser.add_argument(
        "--text", type=Path, help="a UTF-8 file (default: the language reference that comes with Python)"
    )
    parser.add_argument("--windows", type=int, default=16, help=f"the most windows of {WINDOW} tokens (default: 16)")
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        text = options.text.read_text(encoding="utf-8-sig") if options.text else _language_reference()
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: {error}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model: nn.Module = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    except (OSError, ValueError) as error:
        parser.error(f"model: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    count = min(options.windows, len(tokens) // WINDOW)
    if count < 1:
        parser.error(f"--windows must be at least 1, and the text at least {WINDOW} tokens; it has {len(tokens)}")
    windows = tokens[: count * WINDOW].view(count, WINDOW)

    print(f"{count} windows, {dtype} on {device}\n\n| Scheme | Bits a weight | Perplexity |\n|---|---|---|")
    print(f"| original | {8 * dtype.itemsize} | {perplexity(model.to(device), windows):.2f} |", flush=True)
    for scheme, group in SCHEMES:
        quantized = wg.convert(copy.deepcopy(model), quantize=scheme, group_size=group)
        name = f"{scheme}, groups of {group}" if scheme == "int4_weight" else scheme
        print(f"| {name} | {bits_per_weight(quantized):.2f} | {perplexity(quantized, windows):.2f} |", flush=True)


if __name__ == "__main__":
    main()

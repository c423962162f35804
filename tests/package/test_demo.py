"""`python -m warpgemm`."""

import re

import pytest
import torch
import transformers

from warpgemm import _C
from warpgemm._cli.demo import main
from warpgemm._cli.info import kernel_lines

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": transformers.BertConfig(**SIZES, vocab_size=100, max_position_embeddings=16),
    "gpt2": transformers.GPT2Config(n_embd=32, n_inner=64, n_layer=2, n_head=2, vocab_size=100),
    "llama": transformers.LlamaConfig(**SIZES, vocab_size=100),
    "vit": transformers.ViTConfig(**SIZES, image_size=32),
    "t5": transformers.T5Config(d_model=32, d_ff=64, num_layers=1, num_heads=2, vocab_size=100),
}
# The number of blocks, and the epilogue of each one's first product.
BLOCKS = {
    "bert": (1, "bias, gelu"),
    "gpt2": (2, "bias, gelu_tanh"),
    "llama": (1, "silu, gate"),
    "vit": (1, "bias, gelu"),
    "t5": (2, "relu"),
}


def check_report(text):
    assert float(re.search(r"error against the original: (\S+)", text)[1]) < 0.05
    assert float(re.search(r"speed-up (\S+)x", text)[1]) > 0
    assert ("no warpgemm kernel ran" in text) == (not torch.cuda.is_available())
    assert re.search(r"wgmma_|mma\.sync_" if torch.cuda.is_available() else "ATen runs", text)


def test_the_built_in_model(capsys):
    assert main(["--batch", "2", "--tokens", "16"]) == 0
    text = capsys.readouterr().out
    check_report(text)
    layers = 12 if torch.cuda.is_available() else 2
    assert re.search(rf"\[0-{layers - 1}\] +fused .*down\(gelu\(up\(x\)\)\) \+ residual", text)
    assert re.search(rf" {layers} +32 +3072 +768  bias, gelu  ", text)
    assert re.search(rf" {layers} +32 +768 +3072  bias, residual  ", text)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_model_in_a_folder(capsys, tmp_path, family):
    transformers.AutoModel.from_config(CONFIGS[family]).save_pretrained(tmp_path / "my model")
    assert main([f"{tmp_path}/my model/", "--batch", "2"]) == 0
    text = capsys.readouterr().out
    check_report(text)
    blocks, epilogue = BLOCKS[family]
    assert re.search(rf" {blocks} +\d+ +64 +32  {epilogue}  ", text)
    assert re.search(rf" {blocks} +\d+ +32 +64  ", text)


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_it_says_where_the_default_would_fuse_nothing(capsys, dtype):
    assert main(["--batch", "1", "--tokens", "4", "--dtype", dtype]) == 0
    is_at_parity = dtype == ("bf16" if torch.cuda.is_available() else "fp32")
    assert ("converts with force=True" in capsys.readouterr().out) != is_at_parity


def test_a_bad_model_gets_one_clear_message(capsys, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "config.json").write_text("{")
    resnet = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], image_size=32)
    transformers.AutoModel.from_config(resnet).save_pretrained(tmp_path / "resnet")
    faults = {
        "absent": "does not exist",
        "": "has no config.json",
        "broken": "cannot load model",
        "broken/config.json": "is a file",
        "resnet": "calls no nn.Linear",
    }
    for name, message in faults.items():
        assert main([str(tmp_path / name), "--batch", "1"]) == 1
        assert message in capsys.readouterr().err


def test_a_bad_size_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["--batch", "0"])
    assert "--batch: '0' is not a positive whole number" in capsys.readouterr().err


def test_info_has_the_versions_the_build_and_each_gpus_kernels(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__}, built for {torch.__version__}" in text
    assert re.search(r"architectures: .*sm_\d+", text)
    assert ("no GPU" in text) != torch.cuda.is_available()
    assert bool(re.search(r"\d+  mma.sync +linear: .*bf16", text)) == torch.cuda.is_available()


def test_info_lists_only_the_kernels_that_a_gpu_can_run():
    assert kernel_lines(50, 48 * 1024) == ["  none: this build does not cover it"]
    if (90, False) in _C._build_targets():
        assert any("wgmma.sp" in line and "sparse: bf16, fp16" in line for line in kernel_lines(90, 227 * 1024))

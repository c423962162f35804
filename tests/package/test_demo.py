"""`python -m warpgemm`."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support.workflows import pretrained

from warpgemm import _C
from warpgemm._cli import demo_models
from warpgemm._cli.info import kernel_lines
from warpgemm._cli.main import main

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": transformers.BertConfig(**SIZES, vocab_size=100, max_position_embeddings=16),
    "gpt2": transformers.GPT2Config(n_embd=32, n_inner=64, n_layer=2, n_head=2, vocab_size=100),
    "llama": transformers.LlamaConfig(**SIZES, vocab_size=100),
    "vit": transformers.ViTConfig(**SIZES, image_size=32),
    "t5": transformers.T5Config(d_model=32, d_ff=64, num_layers=1, num_heads=2, vocab_size=100),
}
SMALL = ["--batch", "2", "--tokens", "16"]


def check_comparison(text, generates):
    assert re.search(r"\b[1-9]\d* fused", text)
    assert float(re.search(r"the gradients differ by (\S+)", text)[1]) < (0.2 if torch.cuda.is_available() else 1e-3)
    assert [float(ratio) > 0 for ratio in re.findall(r"speed-up (\S+)x", text)] == [True] * (1 + generates)
    assert text.count("peak memory") == 1 + generates
    assert ("no warpgemm kernel ran" in text) == (not torch.cuda.is_available())
    assert not generates or torch.cuda.is_available() or "24 tokens, of which the first 24 agree" in text


def test_the_default_is_a_real_model_that_writes_the_same_text(capsys):
    pretrained(transformers.AutoModelForCausalLM, demo_models.DEFAULT_MODEL)
    assert main(SMALL) == 0
    check_comparison(text := capsys.readouterr().out, generates=True)
    assert ("stands in" not in text, "converted: 'Gravity is the force that " in text) == (True, True)
    assert int(re.search(r"converted (\d+) MiB", text)[1]) > 250  # its gradients


def test_without_the_network_a_random_model_stands_in(capsys, monkeypatch):
    def refuse(*_, **__):
        raise OSError("no route to the hub")

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    monkeypatch.setattr(demo_models, "_DEFAULT_SIZES", {**SIZES, "vocab_size": 100})
    assert main(SMALL) == 0
    check_comparison(text := capsys.readouterr().out, generates=True)
    assert "cannot be downloaded, so a random model" in text


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_without_transformers_an_encoder_stands_in(capsys, monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert main(["--batch", "1", "--tokens", "4", "--dtype", dtype]) == 0
    text, is_at_parity = capsys.readouterr().out, dtype == ("bf16" if torch.cuda.is_available() else "fp32")
    assert re.search(r"transformers is not installed.*\] +fused .*down\(gelu\(up\(x\)\)\) \+ residual", text, re.DOTALL)
    assert ("converts with force=True" in text) != is_at_parity
    assert main(["some/model"]) == 1
    assert "pip install transformers" in capsys.readouterr().err


@pytest.mark.parametrize("family", CONFIGS)
def test_a_model_in_a_folder(capsys, tmp_path, family):
    generates = family in ("gpt2", "llama")
    kind = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    kind.from_config(CONFIGS[family]).save_pretrained(tmp_path / "my model")
    assert main([f"{tmp_path}/my model/", "--batch", "2"]) == 0
    check_comparison(capsys.readouterr().out, generates)


def test_the_fine_tuning_example_lowers_the_held_out_loss(capsys, tmp_path, monkeypatch):
    pretrained(transformers.AutoModelForCausalLM, demo_models.DEFAULT_MODEL)
    (text := tmp_path / "text.txt").write_text("Every warp waits for its stage. " * 60, encoding="utf-8-sig")
    options = ["--text", str(text), "--steps", "3", "--batch", "2", "--tokens", "16", "--out", str(tmp_path / "out")]
    monkeypatch.setattr(sys, "argv", ["finetune_lora.py", *options])
    runpy.run_path(Path(__file__).parents[2] / "examples" / "finetune_lora.py", run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"held-out loss: (\S+) before, (\S+) after", printed).groups())
    assert (after < before, "with LoRA" in printed, (tmp_path / "out" / "adapter_config.json").is_file()) == (True,) * 3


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
        "resnet": "has no nn.Linear",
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

"""`python -m warpgemm`."""

import re

import pytest
import torch
import transformers

from warpgemm.__main__ import main

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "bert": transformers.BertConfig(**SIZES, vocab_size=100, max_position_embeddings=16),
    "llama": transformers.LlamaConfig(**SIZES, vocab_size=100),
    "vit": transformers.ViTConfig(**SIZES, image_size=32),
    "t5": transformers.T5Config(d_model=32, d_ff=64, num_layers=1, num_heads=2, vocab_size=100),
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
    assert re.search(r" 32 +3072 +768 ", text)


@pytest.mark.parametrize("family", CONFIGS)
def test_a_model_in_a_folder(capsys, tmp_path, family):
    transformers.AutoModel.from_config(CONFIGS[family]).save_pretrained(tmp_path / "my model")
    assert main([f"{tmp_path}/my model/", "--batch", "2"]) == 0
    check_report(capsys.readouterr().out)


def test_a_bad_model_gets_one_clear_message(capsys, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "config.json").write_text("{")
    gpt2 = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=100)
    transformers.AutoModel.from_config(gpt2).save_pretrained(tmp_path / "gpt2")
    faults = {
        "absent": "does not exist",
        "": "has no config.json",
        "broken": "cannot load model",
        "broken/config.json": "is a file",
        "gpt2": "calls no nn.Linear",
    }
    for name, message in faults.items():
        assert main([str(tmp_path / name), "--batch", "1"]) == 1
        assert message in capsys.readouterr().err


def test_a_bad_size_is_named(capsys):
    with pytest.raises(SystemExit):
        main(["--batch", "0"])
    assert "--batch: '0' is not a positive whole number" in capsys.readouterr().err

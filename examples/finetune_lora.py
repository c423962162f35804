"""Fine-tunes a language model on a text with LoRA, through transformers' Trainer. Only one line is warpgemm's.

python examples/finetune_lora.py [--model NAME_OR_FOLDER] [--text FILE] [--steps N] [--out FOLDER]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers

import warpgemm as wg

HELD_OUT = 8  # sequences, from the end of the text


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=512, help="in each sequence")
    parser.add_argument("--out", default="finetuned", help="the folder for the adapter")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.tokens - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --tokens at least 2")
    try:
        options.text = options.text.read_text(encoding="utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        parser.error(f"--text: {error}")
    return options


def main() -> None:
    options, on_gpu = parse(), torch.cuda.is_available()
    tokens = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(options.model)(options.text, verbose=False).input_ids
    )
    sequences = [{"input_ids": one, "labels": one} for one in tokens.split(options.tokens)[:-1]]
    if len(sequences) <= HELD_OUT:
        raise SystemExit(f"--text has {len(tokens)} tokens, but needs over {(HELD_OUT + 1) * options.tokens}")

    dtype = torch.bfloat16 if on_gpu else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    wg.convert(adapted, fuse_loss=True)

    settings = transformers.TrainingArguments(
        output_dir=options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=5e-4,
        bf16=on_gpu,  # under autocast, the fp32 adapters run inside the layers' kernels
        dataloader_pin_memory=on_gpu,
        prediction_loss_only=True,
        logging_steps=10,
        save_strategy="no",
    )
    trainer = transformers.Trainer(
        adapted, settings, train_dataset=sequences[:-HELD_OUT], eval_dataset=sequences[-HELD_OUT:]
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(wg.report(adapted))
    print(f"held-out loss: {before:.3f} before, {trainer.evaluate()['eval_loss']:.3f} after")
    adapted.save_pretrained(options.out)  # an ordinary adapter, which loads without warpgemm


if __name__ == "__main__":
    main()

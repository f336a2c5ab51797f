"""Fine-tunes distilgpt2 on a text file with the transformers Trainer, which picks XLA by itself."""

import argparse
import inspect
import tempfile
from pathlib import Path

import torch
import transformers

import xla_optim

MODEL, LENGTH = "distilbert/distilgpt2", 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="what to learn (default: the source of argparse)")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--tiny", action="store_true", help="a tiny random model: nothing to download")
parser.add_argument("--output", type=Path, help="where to save the model")
args = parser.parse_args()

xla_optim.swap_optimizers()  # The Trainer now builds ours, from its own arguments.
torch.manual_seed(0)
text = args.text.read_text() if args.text else inspect.getsource(argparse)
if args.tiny:
    config = transformers.GPT2Config(
        vocab_size=256, n_positions=LENGTH, n_embd=32, n_layer=1, n_head=2
    )
    model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
else:
    # The Hub's kernels, which are on by default, refuse XLA devices.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"]
rows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)

with tempfile.TemporaryDirectory() as scratch:
    trainer = transformers.Trainer(
        model=model,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        args=transformers.TrainingArguments(
            output_dir=scratch,
            max_steps=args.steps,
            per_device_train_batch_size=4,
            dataloader_drop_last=True,
            learning_rate=1e-2 if args.tiny else 5e-5,
            logging_steps=5,
            save_strategy="no",
            disable_tqdm=True,
        ),
    )
    trainer.train()
    if args.output:
        trainer.save_model(str(args.output))
for entry in trainer.state.log_history:
    if "loss" in entry:
        print(f"step {entry['step']}: loss {entry['loss']:.4f}")

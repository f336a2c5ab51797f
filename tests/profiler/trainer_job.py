"""A Trainer on padded batches: `trainer_job.py OPTIM LAYERS STEPS`."""

import sys

import transformers
from torch_xla._internal import tpu


def refuse(key):
    raise RuntimeError(f"a test asked the metadata server for {key}")


tpu._get_metadata = refuse
optim, layers, steps = sys.argv[1], *map(int, sys.argv[2:])
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=layers, n_head=2)
row = {"input_ids": [1, 2, 3, 0], "labels": [1, 2, 3, -100], "attention_mask": [1, 1, 1, 0]}
arguments = transformers.TrainingArguments(
    "out", optim=optim, max_steps=steps, logging_steps=1, save_strategy="no", disable_tqdm=True
)
model = transformers.GPT2LMHeadModel(config)
transformers.Trainer(model=model, args=arguments, train_dataset=[row] * 8 * steps).train()

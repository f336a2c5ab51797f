"""An ordinary Trainer script, which `trainer.py` runs. It imports nothing of ours.

After each log it prints the loss and the times of the steps, and waits for a line on stdin.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time

import peft
import torch
import torch_xla.core.xla_model as xm
import transformers

WIDTH, HEADS = 64, 4
ROWS, LENGTH, ACCUMULATION = 2, 16, 2
TOKENS = 256  # With a real vocabulary, the wall time would be that of the CPU device.
IGNORED_LABEL = -100


def gpt2(layers):
    config = transformers.GPT2Config(n_layer=layers, n_embd=WIDTH, n_head=HEADS, vocab_size=TOKENS)
    return transformers.GPT2LMHeadModel(config)


def llama(layers):
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_attention_heads=HEADS,
        attention_dropout=0.1,
        vocab_size=TOKENS,
    )
    return transformers.LlamaForCausalLM(config)


def llama_with_lora(layers):
    return peft.get_peft_model(
        llama(layers), peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1)
    )


MODELS = {"gpt2": gpt2, "llama-lora": llama_with_lora}


def padded_row():
    """Every row is padded: transformers drops a mask of all ones, which changes the graph."""
    tokens = torch.randint(TOKENS, (LENGTH,))
    is_real = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH, ())
    return {
        "input_ids": tokens,
        "attention_mask": is_real.long(),
        "labels": tokens.masked_fill(~is_real, IGNORED_LABEL),
    }


class Clock(transformers.TrainerCallback):
    """Times from the end of one step to the end of the next, unless a log lies between them."""

    def __init__(self):
        self.cpu, self.wall = [], []

    def on_step_end(self, *_, **__):
        self.cpu.append(time.thread_time())
        self.wall.append(time.perf_counter())

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.end_turn(logs["loss"])

    def end_turn(self, loss):
        xm.wait_device_ops()  # Or this job would run on into the next one's turn.
        cpu, wall = ([b - a for a, b in itertools.pairwise(x)] for x in (self.cpu, self.wall))
        print("turn", json.dumps({"loss": loss, "cpu": cpu, "wall": wall}), flush=True)
        self.cpu, self.wall = [], []
        if not sys.stdin.readline():
            sys.exit("stdin has closed")


def train(name, args, folder):
    transformers.set_seed(0)
    steps = args.turns * args.steps
    arguments = transformers.TrainingArguments(
        folder,
        optim="adamw_torch",  # The default is fused, which torch lacks on XLA.
        learning_rate=1e-3,
        max_steps=steps,
        per_device_train_batch_size=ROWS,
        gradient_accumulation_steps=ACCUMULATION,
        logging_steps=args.steps,
        save_strategy="no",
        disable_tqdm=True,
    )
    transformers.Trainer(
        model=MODELS[name](args.layers),
        args=arguments,
        train_dataset=[padded_row() for _ in range(steps * ROWS * ACCUMULATION)],
        callbacks=[Clock()],
    ).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    for option in ("--layers", "--turns", "--steps"):
        parser.add_argument(option, type=int, required=True)
    args = parser.parse_args()
    # The backward pass then runs on this thread, and counts towards its CPU time.
    with tempfile.TemporaryDirectory() as folder, torch.autograd.set_multithreading_enabled(False):
        for name in args.models:
            train(name, args, folder)

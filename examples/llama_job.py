"""What the two pretraining examples share: a small Llama, its text and its optimizer."""

import argparse
import inspect
import math

import torch
import transformers

import xla_optim

BATCH, LENGTH = 16, 32
TEXT = torch.tensor(list(inspect.getsource(argparse).encode()))  # One token for each byte.


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", help="where checkpoints are kept")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--replicas", type=int, default=1, help="the mesh's data-parallel axis")
    return parser.parse_args()


def make_model(layers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=layers, use_cache=False, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def make_optimizer(model, steps):
    def warm_up_and_decay(step):
        return min(1, (step + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2

    optimizer = xla_optim.muon_with_adamw(model, lr=1e-2, max_grad_norm=1.0)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_and_decay)


def batch_of(step):
    """It depends on the step alone, so a resumed run reads on where the last one stopped."""
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(TEXT) - LENGTH, (BATCH, 1), generator=generator)
    return TEXT[starts + torch.arange(LENGTH)]

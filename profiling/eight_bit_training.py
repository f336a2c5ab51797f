"""Trains with AdamW's moments in float32, in 8 bits and in torchao's 8 bits, and plots the loss.

One job trains the transformer of `precision.py` from scratch, on source code from Python's
standard library. The other fine-tunes distilgpt2 on Python's language reference. Within a seed,
all optimizers get the same initial weights, batches and dropout. Every loss is measured on fixed
batches from the last tenth of the text, which no run trains on.

It needs matplotlib, transformers, and torchao with a C++ compiler for `torch.compile`.
"""

import argparse
import importlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from precision import BATCH, LENGTH, CharacterModel, random_windows, source_bytes
from torch import nn
from torchao.optim import AdamW8bit
from transformers import AutoModelForCausalLM, AutoTokenizer

import xla_optim


def given_parameters(kind, **fixed):
    return lambda model, **options: kind(model.parameters(), **fixed, **options)


OPTIMIZERS = {
    "float32": given_parameters(xla_optim.AdamW),
    "state_bits=8": given_parameters(xla_optim.AdamW, state_bits=8),
    "torchao": given_parameters(AdamW8bit),
}
PRETRAINED = "distilbert/distilgpt2"
# These hold about as many bytes as a run reads, so the model cannot learn them by heart.
MODULES = "argparse difflib doctest inspect mailbox pickle pydoc subprocess tarfile typing"


@dataclass(frozen=True)
class Job:
    make_model: Callable[[], nn.Module]
    read_tokens: Callable[[], torch.Tensor]
    batch: int
    length: int
    lr: float
    steps: int
    steps_between_evaluations: int
    held_out_batches: int


class PretrainedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(PRETRAINED)

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def library_tokens():
    return source_bytes(*map(importlib.import_module, MODULES.split()))


def reference_tokens():
    # Some topics repeat the paragraphs of others, which would leak into the held-out text.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    text = " ".join(" ".join(paragraphs).split())
    return torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids)


FROM_SCRATCH = Job(CharacterModel, library_tokens, BATCH, LENGTH, 3e-3, 2000, 100, 64)
FINE_TUNING = Job(PretrainedModel, reference_tokens, 2, 64, 5e-5, 120, 30, 16)
RUNS = {
    **{f"from scratch, seed {seed}": (FROM_SCRATCH, seed) for seed in range(3)},
    "fine-tuning distilgpt2": (FINE_TUNING, 0),
}


def next_token_loss(model, tokens):
    logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model, batches):
    model.eval()
    loss = sum(next_token_loss(model, tokens).item() for tokens in batches) / len(batches)
    model.train()
    return loss


def warm_up_and_decay(step, steps):
    """The rate rises for the first 5% of the steps, and follows a cosine to a tenth of its peak."""
    return min(1, (step + 1) / (0.05 * steps)) * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def draw_batches(job, text, count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [random_windows(text, job.batch, job.length, generator) for _ in range(count)]


def train(job, seed, make_optimizer):
    """Pairs of a step and the held-out loss after it."""
    text = job.read_tokens()
    split = len(text) * 9 // 10
    held_out = draw_batches(job, text[split:], job.held_out_batches, seed=0)
    torch.manual_seed(seed)
    model = job.make_model()
    optimizer = make_optimizer(model, lr=job.lr, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, partial(warm_up_and_decay, steps=job.steps)
    )
    curve = [(0, held_out_loss(model, held_out))]
    for step, tokens in enumerate(draw_batches(job, text[:split], job.steps, seed), start=1):
        # Dropout must not depend on whether an optimizer draws random numbers.
        torch.manual_seed(seed * job.steps + step)
        optimizer.zero_grad()
        next_token_loss(model, tokens).backward()
        optimizer.step()
        schedule.step()
        if step % job.steps_between_evaluations == 0:
            curve.append((step, held_out_loss(model, held_out)))
    return curve


def load_or_train(run, optimizer, cache):
    if cache is None:
        return train(*RUNS[run], OPTIMIZERS[optimizer])
    path = cache / f"{run}, {optimizer}.json"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(train(*RUNS[run], OPTIMIZERS[optimizer])))
    return json.loads(path.read_text())


def table_row(run, curves):
    float32, *others = (curve[-1][1] for curve in curves.values())
    cells = [f"{loss:.4f} ({loss / float32 - 1:+.2%})" for loss in others]
    return f"| {' | '.join([run, f'{float32:.4f}', *cells])} |"


def plot(results, path):
    figure, panels = plt.subplots(1, len(results), figsize=(9, 2.8), layout="constrained")
    for axes, (run, curves) in zip(panels, results.items(), strict=True):
        for (optimizer, curve), style in zip(curves.items(), ["-", "--", ":"], strict=True):
            # The loss before training is the same for all, and would flatten the rest.
            axes.plot(*zip(*curve[1:], strict=True), style, label=optimizer)
        axes.set_title(run, fontsize="medium")
        axes.set_xlabel("step")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("held-out loss")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("eight_bit.png"))
    parser.add_argument("--cache", type=Path, help="a folder that keeps each finished run's curve")
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(f"| held-out loss | {' | '.join(OPTIMIZERS)} |\n|---|---|---|---|")
    results = {}
    for run in RUNS:
        results[run] = {name: load_or_train(run, name, args.cache) for name in OPTIMIZERS}
        print(table_row(run, results[run]), flush=True)
    plot(results, args.plot)

"""Trains a small character-level transformer in float32 and in each bfloat16 mode, and plots it.

The text is Python's own `argparse.py`. Forward and backward run in float32 from the stored
weights, so the curves differ only in how the optimizer keeps them.
"""

import argparse
import inspect
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

import xla_optim

LENGTH, WIDTH, BATCH = 32, 64, 16
MODES = {
    "float32": (torch.float32, {}),
    'rounding="nearest", as in torch.optim': (torch.bfloat16, {"rounding": "nearest"}),
    "master_weights=True": (torch.bfloat16, {"master_weights": True}),
    'rounding="kahan"': (torch.bfloat16, {"rounding": "kahan"}),
    "bfloat16 by default": (torch.bfloat16, {}),
}


class CharacterModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.encoder(self.embedding(tokens) + self.position, mask, is_causal=True))


def source_bytes(*modules):
    """The source code of these modules, with one token for each byte."""
    return torch.tensor(list("".join(map(inspect.getsource, modules)).encode()))


def random_windows(text, batch=BATCH, length=LENGTH, generator=None):
    """Rows of `length + 1` tokens, so that each of `length` inputs has a next token to predict."""
    starts = torch.randint(len(text) - length, (batch, 1), generator=generator)
    return text[starts + torch.arange(length + 1)]


def train(dtype, options, steps, lr):
    """The loss of each step, and the bytes that weights and state take for each parameter."""
    torch.manual_seed(0)
    text = source_bytes(argparse)
    model, losses = CharacterModel().to(dtype), []
    optimizer = xla_optim.AdamW(model.parameters(), lr=lr, **options)
    for _ in range(steps):
        tokens = random_windows(text)
        weights = {name: param.float() for name, param in model.named_parameters()}
        logits = torch.func.functional_call(model, weights, tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    stored = [*model.parameters(), *(x for s in optimizer.state.values() for x in s.values())]
    return torch.tensor(losses), sum(x.nbytes for x in stored) / sum(
        map(torch.numel, model.parameters())
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("precision.png"))
    args = parser.parse_args()
    window = max(1, args.steps // 20)
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    print("| mode | final loss | bytes per parameter |\n|---|---|---|")
    for (label, mode), style in zip(MODES.items(), ["-", "-", "--", "-.", ":"], strict=True):
        losses, size = train(*mode, args.steps, args.lr)
        smooth = losses.unfold(0, window, 1).mean(1)
        axes.plot(range(window, args.steps + 1), smooth, style, label=label)
        print(f"| {label} | {smooth[-1]:.3f} | {size:.0f} |", flush=True)
    axes.set(xlabel="step", ylabel=f"loss, mean of {window} steps")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(args.plot, dpi=130)

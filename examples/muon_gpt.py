"""A small GPT, with Muon for its hidden matrices and AdamW for the rest, as one optimizer."""

import argparse
import inspect

import torch
import torch_xla
from torch import nn

import xla_optim

LENGTH, WIDTH, HEADS, BATCH = 32, 64, 4, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(self.attention_norm(x)).view(BATCH, LENGTH, 3, HEADS, -1)
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.position))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--layers", type=int, default=2)
args = parser.parse_args()

torch.manual_seed(0)
device, text = torch_xla.device(), torch.tensor(list(inspect.getsource(argparse).encode()))
model = GPT(args.layers).to(device)
optimizer = xla_optim.muon_with_adamw(model, lr=1e-2, max_grad_norm=1.0, skip_nonfinite=True)
print(optimizer)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)

for step in range(args.steps):
    tokens = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)].to(
        device
    )
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    torch_xla.sync()
    if step % 50 == 0 or step == args.steps - 1:
        print(f"step {step}: loss {loss.item():.4f}")

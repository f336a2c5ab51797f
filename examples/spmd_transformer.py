"""A small transformer with its weights and its optimizer state sharded over all devices.

Without a TPU: PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 python examples/spmd_transformer.py
"""

import argparse

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn

import xla_optim

VOCABULARY, LENGTH, WIDTH = 32, 16, 64


class Transformer(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH).to(tokens.device)
        return self.head(self.encoder(self.embedding(tokens), mask, is_causal=True))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--layers", type=int, default=2)
args = parser.parse_args()

xr.use_spmd()
count = xr.global_runtime_device_count()
mesh = xs.Mesh(list(range(count)), (count,), ("fsdp",))

torch.manual_seed(0)
model = Transformer(args.layers).to(torch_xla.device())
for param in model.parameters():
    xs.mark_sharding(param, mesh, ("fsdp", *[None] * (param.ndim - 1)))
# The state takes each parameter's sharding, and the clipping norm is the global one.
optimizer = xla_optim.AdamW(model.parameters(), lr=3e-3, max_grad_norm=1.0)

for step in range(args.steps):
    counting = (torch.randint(VOCABULARY, (4 * count, 1)) + torch.arange(LENGTH + 1)) % VOCABULARY
    tokens = counting.to(torch_xla.device())
    xs.mark_sharding(tokens, mesh, ("fsdp", None))
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    loss.backward()
    optimizer.step()
    torch_xla.sync()
    if step % 20 == 0 or step == args.steps - 1:
        print(f"step {step}: loss {loss.item():.4f}")

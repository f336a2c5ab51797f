"""A torch_xla training loop. Only the optimizer's line differs from one that uses torch.optim."""

import argparse

import torch
import torch_xla
from torch import nn

import xla_optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
steps = parser.parse_args().steps

torch.manual_seed(0)
device = torch_xla.device()
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
optimizer = xla_optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

for step in range(steps):
    inputs = torch.randn(128, 16).to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()  # Before the sync, or the gradients are outputs of the graph.
    schedule.step()
    torch_xla.sync()
    if step % 50 == 0 or step == steps - 1:
        print(f"step {step}: loss {loss.item():.4f}")

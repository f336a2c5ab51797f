"""A captured training step: the model is traced once, and each call launches the step."""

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
layers = [nn.Linear(16, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1)]
model = nn.Sequential(*layers).to(device)
optimizer = xla_optim.AdamW(model.parameters(), lr=1e-2, max_grad_norm=1.0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


@xla_optim.capture
def train_step(inputs, targets):
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


for step in range(steps):
    # The function's Python runs on every call. Read the loss out here, after the step's launch.
    inputs = torch.randn(128, 16)
    loss = train_step(inputs.to(device), inputs.sin().sum(1, keepdim=True).to(device))
    schedule.step()
    if step % 50 == 0 or step == steps - 1:
        print(f"step {step}: loss {loss.item():.4f}")

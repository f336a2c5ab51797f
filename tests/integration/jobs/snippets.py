"""Runs the Python snippets of some pages, each page with the names that the README promises."""

import re
import sys
from pathlib import Path

import torch
import torch_xla

import xla_optim

if sys.argv[1] == "spmd":
    torch_xla.runtime.use_spmd()

for page in map(Path, sys.argv[2:]):
    torch.manual_seed(0)
    device = torch_xla.device()
    names = {
        "torch": torch,
        "torch_xla": torch_xla,
        "xla_optim": xla_optim,
        "device": device,
        "model": torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 4)).to(device),
        "loader": [(torch.randn(4, 8), torch.randn(4, 4)) for _ in range(6)],
        "loss_fn": torch.nn.functional.mse_loss,
    }
    text = page.read_text()
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        # Blank lines in front make a traceback name the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), names)
        print(f"ran a snippet of {page.name}")
    torch_xla.sync(wait=True)

"""Host time of `clip_grad_norm_` on the reference model's 200 gradients, with turns taken."""

import statistics
import time

import torch
import torch_xla
from torch.nn.utils import clip_grad

import xla_optim
from xla_optim.tools.bench.models import reference_model

CONTENDERS = {
    "torch": clip_grad.clip_grad_norm_,
    "torch_xla's replacement": torch.nn.utils.clip_grad_norm_,
    "ours": xla_optim.clip_grad_norm_,
}

model = reference_model().to(torch_xla.device())
params = list(model.parameters())
times = {name: [] for name in CONTENDERS}
for _ in range(30):
    for name, clip in CONTENDERS.items():
        model(torch.randn(1, 10).to(torch_xla.device())).sum().backward()
        start = time.perf_counter()
        clip(params, 1.0)
        times[name].append(time.perf_counter() - start)
        model.zero_grad()
        torch_xla.sync(wait=True)
medians = {name: statistics.median(samples) * 1e3 for name, samples in times.items()}
for name, median in medians.items():
    print(f"{name:24} {median:6.2f} ms  {median / medians['ours']:5.1f}x ours")

"""Captured steps over 5,000 calls, past an eviction from torch_xla's cache, and under SPMD."""

import gc
import re
import sys
import warnings
from pathlib import Path

import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

import xla_optim

from support.training import xla_counts

warnings.filterwarnings("error", "xla_optim.capture")


def new_step(wrap, prepare=lambda model, optimizer: None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3))).to("xla")
    optimizer = xla_optim.AdamW(model.parameters(), max_grad_norm=1.0, skip_nonfinite=True)
    prepare(model, optimizer)
    traces = []

    @wrap
    def step(inputs):
        traces.append(None)
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, traces


def soak():
    (step, traces), samples = new_step(xla_optim.capture), []
    for period in range(10):
        with xla_counts() as counts:
            for _ in range(500):
                loss = step(torch.randn(4, 8).to("xla"))
        assert not period or (counts.compiles, counts.host_reads) == (0, 0), counts
        gc.collect()
        resident_kb = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        samples.append((resident_kb, sum(type(x) is torch.Tensor for x in gc.get_objects())))
    assert len(traces) < 20 and loss.item() < 1e-3
    assert samples[-1][1] == samples[3][1], samples
    assert samples[-1][0] - samples[3][0] < 3000, samples

    before = len(traces)
    for size in range(1, 12):  # More programs than the cache holds.
        torch.ones(size).to("xla").exp().cpu()
    losses = [step(torch.randn(4, 8).to("xla")).item() for _ in range(4)]
    assert len(traces) == before + 1 and max(losses) < 1e-3, (traces, losses)


def spmd():
    xr.use_spmd()
    mesh, results = xs.Mesh([0, 1, 2, 3], (4,), ("data",)), []

    def prepare(model, optimizer):
        xs.mark_sharding(model[0].weight, mesh, ("data", None))
        optimizer.shard_state(mesh, "data")

    for wrap in (lambda function: function, xla_optim.capture):
        (step, traces), losses = new_step(wrap, prepare), []
        for _ in range(12):
            inputs = torch.randn(8, 8).to("xla")
            xs.mark_sharding(inputs, mesh, ("data", None))
            loss = step(inputs)
            torch_xla.sync()
            losses.append(loss.item())
        results.append(losses)
    torch.testing.assert_close(*results, rtol=1e-6, atol=0)
    assert len(traces) <= 6, traces


globals()[sys.argv[1]]()
print("passed")

"""5,000 steps with a schedule and checkpoints: memory and live tensors must stay flat."""

import gc
import io
import re
import sys
from pathlib import Path

import torch
import torch_xla
import torch_xla.core.xla_model as xm

import xla_optim

from support.training import xla_counts

STEPS, PERIOD = 5000, 250

model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6))).to("xla")
if is_captured := sys.argv[1] == "captured":
    xla_optim.capture(model)
optimizer = xla_optim.AdamW(model.parameters(), max_grad_norm=1.0, skip_nonfinite=True)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, STEPS + 1)
compiles, samples = 0, []

for _ in range(STEPS // PERIOD):
    with xla_counts() as counts:
        for _ in range(PERIOD):
            optimizer.zero_grad()
            model(torch.randn(4, 8).to("xla")).square().mean().backward()
            optimizer.step()
            schedule.step()
            torch_xla.sync()
    # Recording reads its constants once.
    assert counts.host_reads == 0 or (is_captured and not samples)
    assert counts.recorded_nodes == 2 * PERIOD * is_captured
    compiles += counts.compiles

    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    optimizer.load_state_dict(torch.load(file, weights_only=True))
    xm.wait_device_ops()
    gc.collect()
    resident_kb = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    on_device = torch_xla._XLAC._xla_tensors_report(0, "xla:0").count("Tensor: id=")
    in_python = sum(type(x) is torch.Tensor for x in gc.get_objects())
    samples.append((resident_kb, on_device, in_python, len(gc.get_objects())))

settled, last = samples[3], samples[-1]
print(compiles, settled, last)
assert compiles == 1
assert last[1:3] == settled[1:3]
assert last[3] - settled[3] < 200
assert last[0] - settled[0] < 4000, "more than 1 kB a step"
print("passed")

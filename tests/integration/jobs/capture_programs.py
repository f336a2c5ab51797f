"""What the device runs under capture, from XLA's dumps, and what 3,000 steps leave on the host."""

import gc
import os
import re
from pathlib import Path

DUMPS = Path("hlo").absolute()
os.environ["XLA_FLAGS"] += f" --xla_dump_to={DUMPS} --xla_dump_hlo_as_text"

import torch  # noqa: E402
from capture.runs import Job, both, our_warnings, run_checks, traced  # noqa: E402
from torch import nn  # noqa: E402
from torch_xla.utils.checkpoint import checkpoint  # noqa: E402

import xla_optim  # noqa: E402

from support.training import sync, xla_counts  # noqa: E402


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.dropout = nn.LayerNorm(32), nn.Linear(32, 96), nn.Dropout(0.1)

    def forward(self, x):
        query, key, value = self.mix(self.norm(x)).chunk(3, -1)
        # Lowering turns this factor into a parameter, which both passes must share.
        return x + self.dropout((query @ key.mT * 0.17).softmax(-1) @ value)


class Model(nn.Module):
    def __init__(self, checkpointed):
        super().__init__()
        self.first, self.blocks = nn.Linear(32, 32), nn.ModuleList([Block(), Block()])
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x) if self.checkpointed else block(x)
        return x


def newest(pattern):
    return max(DUMPS.glob(pattern)).read_text()


def costs_no_more(*, autocast=False, checkpointed=False):
    def program(wrap):
        model = wrap(Model(checkpointed).to("xla"))
        optimizer = xla_optim.SGD(model.parameters(), lr=0.01)
        sync()
        with xla_counts() as counts:
            for _ in range(2):
                with traced() as ops:
                    with torch.autocast("xla", dtype=torch.bfloat16, enabled=autocast):
                        loss = model(torch.randn(4, 64, 32).to("xla")).float().square().mean()
                    loss.backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    sync()
        assert counts.compiles and counts.executions == 2, counts
        dots = len(re.findall(r" dot\(", newest("*after_optimizations.txt")))
        usage = re.search(r"Total bytes used: (\d+)", newest("*buffer-assignment.txt"))
        return {"dots": dots, "bytes": int(usage[1]), "traced": ops.products}

    captured, usual, nodes = both(program)
    assert nodes == 4, nodes
    print(captured, usual)
    assert captured["traced"] == 0 < usual["traced"]
    assert 0 < captured["dots"] <= usual["dots"]
    assert captured["bytes"] <= 1.05 * usual["bytes"]


def float32():
    costs_no_more()


def autocast():
    costs_no_more(autocast=True)


def checkpointing():
    costs_no_more(checkpointed=True)


def memory_is_flat():
    jobs, samples = [Job(xla_optim.capture, part).run(3) for part in ("model", "step")], []
    for _ in range(6):
        with our_warnings(), xla_counts() as counts:
            for job in jobs:
                for _ in range(500):
                    job.call(job.batch())
                    sync()
        assert not samples or (counts.compiles, counts.host_reads) == (0, 0), counts
        gc.collect()
        resident_kb = int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        objects = gc.get_objects()
        samples.append((resident_kb, len(objects), sum(type(x) is torch.Tensor for x in objects)))
        del objects
    kilobytes, objects, tensors = (
        new - old for new, old in zip(samples[-1], samples[2], strict=True)
    )
    assert kilobytes < 3000 and objects < 200 and tensors == 0, samples

    for size in range(1, 12):  # More programs than torch_xla's cache holds.
        torch.ones(size).to("xla").exp().cpu()
    for job in jobs:
        assert job.run(2).traced.products == 0 and job.losses[-1] < 1e-3, job.losses


run_checks(float32, autocast, checkpointing, memory_is_flat)

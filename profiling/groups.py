"""What one parameter group for each tensor costs on XLA, as layer-wise learning rates make.

A group's options may be edited in place if they are lists or tensors, so each step must look into
those. The rows differ in that, and in whether a scheduler replaces the rates. On a busy machine
read the CPU times: the longer step is interrupted more often, which inflates the clock's ratio.
"""

import argparse
import time

import numpy as np
import torch
import torch_xla

import xla_optim

VARIANTS = {
    "floats": {},
    "floats, with a scheduler": {"scheduled": True},
    "betas as a list": {"betas": [0.9, 0.999]},
    "NumPy rates": {"as_rate": np.float32},
    "tensor rates": {"as_rate": torch.tensor},
}


class Run:
    def __init__(self, count, *, layerwise, scheduled=False, as_rate=float, **options):
        shapes = [(100, 100), (100,)] * (count // 2)
        self.params = [torch.randn(shape).to("xla").requires_grad_() for shape in shapes]
        for param in self.params:
            param.grad = torch.randn(param.shape).to("xla")
        parts = [[param] for param in self.params] if layerwise else [self.params]
        groups = [{"params": x, "lr": as_rate(1e-3 * 0.99**i)} for i, x in enumerate(parts)]
        self.optimizer = xla_optim.AdamW(groups, **options)
        self.schedule = scheduled and torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        torch_xla.sync(wait=True)

    def step(self):
        """This thread's CPU time and the wall time in step(), and all CPU time up to the result."""
        process, wall, thread = time.process_time(), time.perf_counter(), time.thread_time()
        self.optimizer.step()
        thread, wall = time.thread_time() - thread, time.perf_counter() - wall
        torch_xla.sync(wait=True)
        if self.schedule:
            self.schedule.step()
        return thread, wall, time.process_time() - process


def compare(count, options):
    """One group and a group for each tensor take turns. Returns the cells of a row."""
    runs = [Run(count, layerwise=layerwise, **options) for layerwise in (False, True)]
    first = [run.step()[2] for run in runs]
    steps = np.array([[run.step() for run in runs] for _ in range(30)])
    cpu, wall, _ = np.median(steps, axis=0).T
    ratios = [f"{each / one:.2f}x" for one, each in (cpu, wall, first)]
    return [f"{cpu[0] * 1e3:.1f}, {cpu[1] * 1e3:.1f}", *ratios]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[112, 1000])
    counts = parser.parse_args().counts
    Run(2, layerwise=True).step()  # Imports and starts everything.
    print("| tensors | options | CPU ms: one group, one each | ratio | by the clock | first step |")
    for count in counts:
        for label, options in VARIANTS.items():
            *cells, first = compare(count, options)
            cells.append("" if options else first)  # Only the first variant compiles.
            print(f"| {count} | {label} | {' | '.join(cells)} |", flush=True)

"""What one parameter group for each tensor costs on XLA, as layer-wise learning rates make.

A group's options may be edited in place if they are lists or tensors, so each step must look into
those. The rows differ in that, and in whether a scheduler replaces the rates.
"""

import argparse
import statistics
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
        """Milliseconds in step(), and CPU seconds until the device is done, with any compile."""
        cpu, start = time.process_time(), time.perf_counter()
        self.optimizer.step()
        elapsed = time.perf_counter() - start
        torch_xla.sync(wait=True)
        if self.schedule:
            self.schedule.step()
        return elapsed * 1e3, time.process_time() - cpu


def report(count, label, unit, one_group, one_each):
    ratio = one_each / one_group
    print(f"| {count} | {label} | {one_group:.1f} {unit} | {one_each:.1f} {unit} | {ratio:.2f}x |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[112, 1000])
    counts = parser.parse_args().counts
    Run(2, layerwise=True).step()  # Imports and starts everything.
    print("| tensors | step() with | one group | one group each | ratio |")
    for count in counts:
        for label, options in VARIANTS.items():
            runs = [Run(count, layerwise=layerwise, **options) for layerwise in (False, True)]
            first = [run.step()[1] for run in runs]
            if not options:  # The other variants reuse what this one has compiled.
                report(count, "its compile", "CPU s", *first)
            times = zip(*([run.step()[0] for run in runs] for _ in range(30)), strict=True)
            report(count, label, "ms", *map(statistics.median, times))

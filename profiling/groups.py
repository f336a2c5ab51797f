"""What one parameter group for each tensor costs on XLA, as layer-wise learning rates make."""

import argparse
import statistics
import time

import torch
import torch_xla

import xla_optim


class Run:
    def __init__(self, count, *, layerwise):
        shapes = [(100, 100), (100,)] * (count // 2)
        self.params = [torch.randn(shape).to("xla").requires_grad_() for shape in shapes]
        for param in self.params:
            param.grad = torch.randn(param.shape).to("xla")
        groups = [{"params": [p], "lr": 1e-3 * 0.99**i} for i, p in enumerate(self.params)]
        self.optimizer = xla_optim.AdamW(groups if layerwise else self.params)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        torch_xla.sync(wait=True)

    def step(self):
        """Milliseconds in step(), and CPU seconds until the device is done, with any compile."""
        cpu, start = time.process_time(), time.perf_counter()
        self.optimizer.step()
        elapsed = time.perf_counter() - start
        torch_xla.sync(wait=True)
        self.schedule.step()
        return elapsed * 1e3, time.process_time() - cpu


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[112, 1000])
    Run(2, layerwise=True).step()  # Imports and starts everything.
    print("| tensors | step() ms: one group, one each | ratio | first step, CPU s | ratio |")
    for count in parser.parse_args().counts:
        runs = [Run(count, layerwise=layerwise) for layerwise in (False, True)]
        first = [run.step()[1] for run in runs]
        times = zip(*([run.step()[0] for run in runs] for _ in range(30)), strict=True)
        steady = list(map(statistics.median, times))
        cells = [f"{a:.1f}, {b:.1f} | {b / a:.2f}x" for a, b in (steady, first)]
        print(f"| {count} | {' | '.join(cells)} |", flush=True)

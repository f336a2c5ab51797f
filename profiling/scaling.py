"""How the host cost per tensor grows from 200 to 20,000 tensors on XLA."""

import argparse
import statistics
import time

import torch
import torch_xla

import xla_optim
from xla_optim import xla_runtime
from xla_optim.backends import xla_computation


def measure(count, steps):
    """Microseconds per tensor of the first step and of a steady one, and inputs per tensor."""
    shapes = [(16, 16), (16,)] * (count // 2)
    params = [torch.randn(shape).to("xla").requires_grad_() for shape in shapes]
    optimizer, times = xla_optim.Adam(params), []
    xla_computation._build.cache_clear()
    for _ in range(1 + steps):
        for param, shape in zip(params, shapes, strict=True):
            param.grad = torch.randn(shape).to("xla")
        start = time.perf_counter()
        optimizer.step()
        times.append((time.perf_counter() - start) / count * 1e6)
        inputs = xla_runtime.count_graph_inputs(params) - count  # Gradients are usually computed.
        torch_xla.sync(wait=True)
    return times[0], statistics.median(times[1:]), inputs / count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[200, 2000, 20000])
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    measure(4, 1)  # Takes the one-off imports and tracing out of the first row.
    print("tensors  first step us/tensor  steady step us/tensor  inputs/tensor")
    for count in args.counts:
        print(
            "{:7d}  {:20.1f}  {:21.1f}  {:13.2f}".format(count, *measure(count, args.steps)),
            flush=True,
        )

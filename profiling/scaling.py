"""How the host cost per tensor grows from 200 to 20,000 tensors on XLA."""

import argparse
import statistics
import time

import torch
import torch_xla

import xla_optim
from xla_optim.backends.xla import computation
from xla_optim.compat import xla_runtime

FIRST_STEPS = 5


def new_optimizer(count):
    computation._build.cache_clear()
    shapes = [(16, 16), (16,)] * (count // 2)
    return xla_optim.Adam([torch.randn(shape).to("xla").requires_grad_() for shape in shapes])


def step_time(optimizer):
    """Microseconds per tensor."""
    params = optimizer.param_groups[0]["params"]
    for param in params:
        param.grad = torch.randn(param.shape).to("xla")
    start = time.perf_counter()
    optimizer.step()
    return (time.perf_counter() - start) / len(params) * 1e6


def measure(count, steps):
    """The median first step, which builds the computation, the steady one, and the inputs."""
    first = [step_time(new_optimizer(count)) for _ in range(FIRST_STEPS)]
    optimizer, steady = new_optimizer(count), []
    for _ in range(1 + steps):
        steady.append(step_time(optimizer))
        inputs = xla_runtime.count_graph_inputs(optimizer.param_groups[0]["params"])
        torch_xla.sync(wait=True)
    # Less the gradients, which a real graph computes.
    return statistics.median(first), statistics.median(steady[1:]), inputs / count - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[200, 2000, 20000])
    parser.add_argument("--steps", type=int, default=7)
    args = parser.parse_args()
    print("tensors  first step us/tensor  steady step us/tensor  inputs/tensor")
    for count in args.counts:
        print(
            "{:7d}  {:20.1f}  {:21.1f}  {:13.2f}".format(count, *measure(count, args.steps)),
            flush=True,
        )

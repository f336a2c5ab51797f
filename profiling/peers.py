"""Times step() with 8-bit state and with Prodigy, against plain AdamW and the other libraries.

It needs prodigyopt, and torchao with a C++ compiler for `torch.compile`. The contenders take turns,
and each figure is a median.
"""

import argparse
import time
from functools import partial

import numpy as np
import torch
import torch_xla

import xla_optim
from native import SETS, median_ms, parameters
from xla_optim.tools.bench.models import SHAPE_SETS

XLA_SHAPES = {"reference": SETS["small"], "Llama-like": SHAPE_SETS["llama"]()}
STEPS_PER_TURN = 3
EightBitAdamW = partial(xla_optim.AdamW, state_bits=8)


def on_xla(make_optimizer, shapes):
    params = [torch.randn(shape).to("xla").requires_grad_() for shape in shapes]
    for param in params:
        param.grad = torch.randn(param.shape).to("xla")
    return make_optimizer(params)


def take_turn(optimizer):
    times = []
    for _ in range(1 + STEPS_PER_TURN):
        wall, thread = time.perf_counter(), time.thread_time()
        optimizer.step()
        times.append((time.perf_counter() - wall, time.thread_time() - thread))
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()
    # As in `xla-optim bench`, the first step is dropped: another contender has filled the caches.
    return times[1:]


def host_ms(optimizers, rounds):
    """For each optimizer, the time in step() by the clock and as this thread's CPU time."""
    turns = np.array([[take_turn(x) for x in optimizers] for _ in range(1 + rounds)])
    return np.median(turns[1:], axis=(0, 2)) * 1e3  # The first round compiles.


def row(title, first, second):
    print(f"| {title} | {first:.2f} | {second:.2f} | {first / second:.2f}x |", flush=True)


def compare_on_xla(title, makers, shapes, rounds):
    times = host_ms([on_xla(make_optimizer, shapes) for make_optimizer in makers], rounds)
    for clock, first, second in zip(("clock", "CPU time"), *times, strict=True):
        row(f"{title}, {clock}", first, second)


def plain():
    for title, shapes in XLA_SHAPES.items():
        makers = EightBitAdamW, xla_optim.AdamW
        compare_on_xla(f"XLA, 8-bit / plain AdamW, {title}", makers, shapes, rounds=12)


def torchao():
    from torchao.optim import AdamW8bit

    # torchao compiles for each shape, and keeps floats unless 256 divides a tensor's size.
    shapes = [(1024, 1024)] * 4
    steps = {make: make(parameters(shapes, "cpu")).step for make in (AdamW8bit, EightBitAdamW)}
    row("CPU, torchao / our 8-bit AdamW, 4 M elements", *median_ms(steps, 15, "cpu").values())


def prodigyopt():
    from prodigyopt import Prodigy

    makers = Prodigy, xla_optim.Prodigy
    compare_on_xla("XLA, prodigyopt / our Prodigy, reference", makers, SETS["small"], rounds=3)


PEERS = {compare.__name__: compare for compare in (plain, torchao, prodigyopt)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    chosen = parser.parse_args().peers
    print(f"| step(), {torch.get_num_threads()} CPU threads | first, ms | second, ms | ratio |")
    print("|---|---|---|---|")
    for peer in chosen:
        PEERS[peer]()

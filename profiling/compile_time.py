"""CPU seconds until AdamW has compiled on XLA:CPU, over LoRA's ranks and widths."""

import itertools
import time

import torch
import torch_xla

import xla_optim


def seconds(kind, shapes, **options):
    params = [torch.randn(shape).to("xla").requires_grad_() for shape in shapes]
    optimizer, start = kind(params, **options), time.process_time()
    for _ in range(2):  # torch.optim compiles twice.
        for param in params:
            param.grad = torch.randn(param.shape).to("xla")
        optimizer.step()
        torch_xla.sync(wait=True)
    return time.process_time() - start


if __name__ == "__main__":
    for kind in (torch.optim.AdamW, xla_optim.AdamW):
        seconds(kind, [(1,)])  # Imports and starts everything.
    print("| rank x width, 16 pairs | ours / torch.optim | with clipping and skipping / without |")
    for rank, width in itertools.product((4, 8, 16), (512, 768, 1024)):
        shapes = [(rank, width), (width, rank)] * 16
        theirs, ours = (seconds(library.AdamW, shapes) for library in (torch.optim, xla_optim))
        guarded = seconds(xla_optim.AdamW, shapes, max_grad_norm=1.0, skip_nonfinite=True)
        print(f"| {rank} x {width} | {ours / theirs:.2f} | {guarded / ours:.2f} |", flush=True)

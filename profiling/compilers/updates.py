"""Runs updates on XLA:CPU, and returns the programs that torch_xla hands to the compiler."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import torch

import xla_optim
from xla_optim.compat import xla_runtime

_dumps = tempfile.TemporaryDirectory()
# The CPU's own machine code is of no interest.
os.environ["XLA_FLAGS"] = (
    f"--xla_dump_to={_dumps.name} --xla_dump_hlo_as_text --xla_dump_large_constants "
    "--xla_backend_optimization_level=0"
)
# With so small a cache, the last program that ran is the last that was dumped.
os.environ.update(PJRT_DEVICE="CPU", XLA_COMPILATION_CACHE_SIZE="1")


def ours(name, hardware, shapes, dtype=torch.float32, **options):
    """`hardware` is the kind of device that the state is laid out for."""
    with mock.patch.object(xla_runtime, "hardware", lambda: hardware):
        return _program(
            lambda params: getattr(xla_optim, name)(params, **options).step, shapes, dtype, 1
        )


def torchs(name, shapes, dtype=torch.float32, max_grad_norm=None, **options):
    def build(params):
        optimizer = getattr(torch.optim, name)(params, **options)

        def step():
            if max_grad_norm:
                torch.nn.utils.clip_grad_norm_(params, max_grad_norm)
            optimizer.step()

        return step

    # Its first step makes the state, and RAdam's first five are simpler than the rest.
    return _program(build, shapes, dtype, 7 if name == "RAdam" else 2)


def plain_muon(shapes):
    """Muon as people write it by hand: the iteration on one bfloat16 matrix at a time."""

    def build(params):
        buffers = [torch.zeros(param.shape).to("xla") for param in params]

        @torch.no_grad()
        def step():
            for param, buffer in zip(params, buffers, strict=True):
                x = param.grad.lerp(buffer.lerp_(param.grad, 0.05), 0.95).bfloat16()
                is_tall = x.shape[0] > x.shape[1]
                x = x.T if is_tall else x
                x = x / x.norm().clamp(min=1e-7)
                for _ in range(5):
                    gram = x @ x.T
                    x = 3.4445 * x + (-4.775 * gram + 2.0315 * (gram @ gram)) @ x
                param.mul_(1 - 1e-4).add_(x.T if is_tall else x, alpha=-1e-3)

        return step

    return _program(build, shapes, torch.float32, 1)


def last_buffer_assignment():
    """Where XLA:CPU has put each value of the program that was returned last."""
    (path,) = Path(_dumps.name).glob("*buffer-assignment.txt")
    return path.read_text()


def _program(build, shapes, dtype, steps):
    import torch_xla

    def filled(shape):
        return torch.full(shape, 0.5, dtype=dtype).to("xla")

    params = [filled(shape).requires_grad_() for shape in shapes]
    step = build(params)
    torch_xla.sync(wait=True)
    for _ in range(steps):
        for param in params:
            param.grad = filled(param.shape)
        step()
        for param in params:
            param.grad = None  # Or clipped gradients would be outputs too.
        torch_xla.sync(wait=True)
    return last_program()


def last_program():
    newest = max(Path(_dumps.name).glob("*before_optimizations.txt"))
    module = newest.name.partition(".")[0]
    for path in set(Path(_dumps.name).iterdir()) - set(Path(_dumps.name).glob(f"{module}.*.txt")):
        path.unlink()
    return newest.read_text()

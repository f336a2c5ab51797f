"""What the real TPU and GPU compilers make of an update, against torch.optim's own program.

It needs neither device, but each compiler in an environment of its own, which you prepare with
`.ci/env gpu -r profiling/compilers/gpu.txt`, and likewise for `tpu`. Cycles are the
compiler's estimate for its kernels, not a measured time.
"""

import argparse
import inspect
import math
import re
import statistics
import time
from unittest import mock

import checkpointing
import torch
import updates
from remote import compile_for

import xla_optim
from xla_optim.backends.xla import tuning

LARGE = [(2048, 8192)] * 2
SMALL = {
    "48 layers of the reference model": [(100, 100), (100,)] * 48,
    "96 LoRA matrices": [(8, 1024), (1024, 8)] * 48,
}
GUARDS = {"max_grad_norm": 1.0, "skip_nonfinite": True}
ELEMENTWISE = "AdamW Adam SGD Adamax NAdam RAdam Adagrad Adadelta RMSprop Rprop ASGD".split()  # noqa: SIM905
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def header(*titles):
    print()
    row(*titles)
    print("|---" * len(titles) + "|")


def cycles(ours, theirs, chips):
    return [
        f"{compile_for(x, ours)['cycles'] / compile_for(x, theirs)['cycles']:.3f}" for x in chips
    ]


def rules(args):
    header("cycles, ours / torch.optim's", "dtype", "weight decay", *args.chips)
    for name in args.optimizers or ELEMENTWISE:
        decays = "weight_decay" in inspect.signature(getattr(xla_optim, name)).parameters
        for dtype in args.dtypes:
            for decay in (0.0, 0.1) if decays else (None,):
                options = {"momentum": 0.9} if name == "SGD" else {}
                options |= {"weight_decay": decay} if decays else {}
                ours = updates.ours(name, "TPU", LARGE, DTYPES[dtype], **options)
                theirs = updates.torchs(name, LARGE, DTYPES[dtype], **options)
                row(name, dtype, str(decay), *cycles(ours, theirs, args.chips))


def features(args):
    header("cycles, ours / torch.optim's", "dtype", "feature", *args.chips)
    for name in args.optimizers or ["AdamW"]:
        ours = updates.ours(name, "TPU", LARGE, torch.bfloat16, rounding="stochastic")
        theirs = updates.torchs(name, LARGE, torch.bfloat16)
        row(name, "bfloat16", "stochastic rounding", *cycles(ours, theirs, args.chips))
        for dtype in args.dtypes:
            ours = updates.ours(name, "TPU", LARGE, DTYPES[dtype], **GUARDS)
            theirs = updates.torchs(name, LARGE, DTYPES[dtype], max_grad_norm=1.0)
            row(name, dtype, "clipping and skipping", *cycles(ours, theirs, args.chips))


def muon(args):
    header("Muon / plain bfloat16, three 1024 x 1024", "cycles", "compile time")
    shapes = [(1024, 1024)] * 3
    programs = updates.ours("Muon", "TPU", shapes), updates.plain_muon(shapes)
    for chip in args.chips:
        ours, plain = (compile_for(chip, program) for program in programs)
        row(chip, *(f"{ours[key] / plain[key]:.2f}" for key in ("cycles", "seconds")))


def gpu(args):
    header("A100, kernels and copies", "torch.optim", "ours", "ours with clipping and skipping")
    for name in args.optimizers or ["AdamW"]:
        for title, shapes in SMALL.items():
            programs = [updates.torchs(name, shapes)]
            programs += [updates.ours(name, "CUDA", shapes, **options) for options in ({}, GUARDS)]
            row(f"{name}, {title}", *(str(compile_for("a100", x)["launches"]) for x in programs))


def memory(args):
    """The peak counts weights, gradients and state. With every buffer donated, it is the inputs."""
    header("bytes per parameter", "options", "compiler", "inputs", "outputs", "temporary", "peak")
    shapes = [(2304, 768), (768, 768), (3072, 768), (768, 3072)] * 4
    count = sum(map(math.prod, shapes))
    for name in args.optimizers or ["AdamW"]:
        for options in ({}, {"state_bits": 8}, GUARDS, {"state_bits": 8} | GUARDS):
            updates.ours(name, "CPU", shapes, **options)
            assignments = {"XLA:CPU": updates.last_buffer_assignment()}
            program = updates.ours(name, "CUDA", shapes, **options)
            assignments["XLA:GPU"] = compile_for("a100", program)["buffers"]
            for compiler, assignment in assignments.items():
                sizes = allocated_bytes(assignment)
                cells = [f"{size / count:.2f}" for size in (*sizes, sum(sizes))]
                row(name, ", ".join(options), compiler, *cells)


def recomputation(_):
    header("gradient checkpointing", "XLA:GPU's temporary MB")
    for title, program in checkpointing.programs():
        row(title, f"{allocated_bytes(compile_for('a100', program)['buffers'])[2] / 2**20:.1f}")


def allocated_bytes(assignment):
    """The bytes of the inputs, of the outputs that reuse no input, and of all other buffers."""
    inputs = outputs = temporary = 0
    for size, role in re.findall(r"^allocation \d+: size (\d+)(.*)", assignment, re.MULTILINE):
        if "parameter" in role:
            inputs += int(size)
        elif "live-out" in role:
            outputs += int(size)
        else:
            temporary += int(size)
    return inputs, outputs, temporary


def packs(args):
    header("AdamW, 112 matrices of 16 x 1024", "v5e, ms at 1.5 GHz", "step() + sync(), ms", "sum")
    shapes = [(16, 1024), (1024, 16)] * 56
    for title, limit in (("packed", tuning.PACKED_ELEMENTS), ("not packed", 0)):
        with mock.patch.object(tuning, "PACKED_ELEMENTS", limit):
            device = compile_for("v5e", updates.ours("AdamW", "TPU", shapes))["cycles"] / 1.5e6
            host = host_ms(shapes)
        row(title, *(f"{ms:.2f}" for ms in (device, host, device + host)))


def host_ms(shapes):
    import torch_xla

    params, times = [torch.ones(shape).to("xla").requires_grad_() for shape in shapes], []
    optimizer = xla_optim.AdamW(params)
    for param in params:
        param.grad = torch.ones(param.shape).to("xla")
    for _ in range(20):
        start = time.perf_counter()
        optimizer.step()
        torch_xla.sync()
        times.append((time.perf_counter() - start) * 1e3)
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()
    return statistics.median(times)


TABLES = {
    table.__name__: table for table in (rules, features, muon, gpu, memory, recomputation, packs)
}

parser = argparse.ArgumentParser(prog="python profiling/compilers", description=__doc__)
parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
parser.add_argument("--optimizers", nargs="+", metavar="NAME", help="any that torch.optim has too")
parser.add_argument(
    "--chips", nargs="+", choices=["v4", "v5e", "v5p", "v6e"], default=["v5e", "v5p", "v6e"]
)
parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
arguments = parser.parse_args()
for chosen in arguments.tables:
    TABLES[chosen](arguments)

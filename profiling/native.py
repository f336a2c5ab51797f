"""Step time and extra memory off XLA, against torch.optim and the memory's streaming limit.

`--device cuda --tests` runs the CUDA tests first, so one command covers a GPU.
"""

import argparse
import ctypes
import functools
import importlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import xla_optim
from xla_optim import build_cache, optimizers
from xla_optim.tools.bench import models

BLOCK = [(2304, 768), (2304,), (768, 768), (3072, 768), (3072,), (768, 3072), *[(768,)] * 6]
SETS = {
    "large": BLOCK * 4,
    "small": [tuple(param.shape) for param in models.reference_model().parameters()],
}
WITH_REDUCTIONS = ("Adafactor", "TransformersAdafactor", "Muon", "NorMuon", "LAMB")
OPTIONS = {"SGD": {"momentum": 0.9}}
# For what torch lacks.
PEERS = {"TransformersAdafactor": ("transformers", "Adafactor"), "LAMB": ("timm.optim", "Lamb")}

# Reads a gradient, and reads and writes the other arrays, with next to no arithmetic.
STREAM = """
#include <stdint.h>
extern "C" void stream(int64_t size, int threads, const float* grad, float** arrays) {{
  float {pointers};
#pragma omp parallel for simd num_threads(threads)
  for (int64_t i = 0; i < size; ++i) {{ {updates} }}
}}
"""


def streaming_step(elements, arrays, device):
    """The least that a rule with so many written arrays must do."""
    grad = torch.randn(elements, device=device)
    written = torch.randn(arrays, elements + 1040, device=device)  # Padded against cache aliasing.
    if device == "cuda":  # The same number of bytes through one in-place op.
        moved = torch.randn((2 * arrays + 1) * elements // 2, device=device)
        return lambda: moved.add_(1.0)
    source = STREAM.format(
        pointers=", ".join(f"*a{i} = arrays[{i}]" for i in range(arrays)),
        updates=" ".join(f"a{i}[i] += grad[i];" for i in range(arrays)),
    )
    stream = build_cache.load_library("stream", source, ["-O3", "-fopenmp"]).stream
    stream.argtypes = [ctypes.c_int64, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]

    def step():
        rows = (ctypes.c_void_p * arrays)(*(row.data_ptr() for row in written))
        stream(elements, torch.get_num_threads(), grad.data_ptr(), rows)

    return step


def parameters(shapes, device, dtype=torch.float32):
    torch.manual_seed(0)
    params = [torch.randn(x, device=device, dtype=dtype, requires_grad=True) for x in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def contenders(name, shapes, device):
    def build(kind, **flags):
        params = parameters([x for x in shapes if "Muon" not in name or len(x) == 2], device)
        optimizer = kind(params, **OPTIONS.get(name, {}), **flags)
        getattr(optimizer, "train", lambda: None)()
        return optimizer

    ours = getattr(xla_optim, name)
    found = {"ours": build(ours), "ours foreach": build(ours, foreach=True)}
    if device == "cuda" and "Muon" not in name:
        found["ours fused"] = build(ours, fused=True)
    if theirs := getattr(torch.optim, name, None):
        defaults = build(theirs).defaults
        found["torch loop"] = build(theirs, **({"foreach": False} if "foreach" in defaults else {}))
        for flag in ("foreach", "fused"):
            if flag in defaults and (name, flag, device) != ("Adagrad", "fused", "cuda"):
                found[f"torch {flag}"] = build(theirs, **{flag: True})
    if name in PEERS:
        module, kind = PEERS[name]
        flags = {"max_grad_norm": None} if name == "LAMB" else {}  # Ours does not clip by default.
        found[f"other {module}"] = build(getattr(importlib.import_module(module), kind), **flags)
    return found


def median_ms(steps, rounds, device):
    """Everyone takes turns, so that the machine's noise falls on all alike."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times = {key: [] for key in steps}
    for _ in range(rounds + 6):  # RAdam does more work from its sixth step on.
        for key, step in steps.items():
            wait()
            start = time.perf_counter()
            step()
            wait()
            times[key].append((time.perf_counter() - start) * 1e3)
    return {key: statistics.median(samples[6:]) for key, samples in times.items()}


def extra_mb(step, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak / 2**20


def report(name, shapes, device, rounds):
    found = contenders(name, shapes, device)
    ours, steps = found["ours"], {key: optimizer.step for key, optimizer in found.items()}
    ours.step()
    if name not in WITH_REDUCTIONS:
        params = ours.param_groups[0]["params"]
        arrays = 1 + sum(value.ndim > 0 for value in ours.state[params[0]].values())
        steps["limit"] = streaming_step(sum(map(torch.numel, params)), arrays, device)
    times = median_ms(steps, rounds, device)
    peers = {key: ms for key, ms in times.items() if key.startswith(("torch", "other"))}
    best = min(peers, key=peers.get, default=None)
    memory = functools.partial(extra_mb, device=device)
    cells = [
        name,
        ours.backends()[0].backend,
        f"{times['ours']:.2f}",
        f"{times['ours'] / times['limit']:.2f}x" if "limit" in times else "-",
        f"{peers[best] / times['ours']:.2f}x ({best[6:]})" if best else "-",
        f"{times['torch foreach'] / times['ours foreach']:.2f}x"
        if "torch foreach" in times
        else "-",
        " / ".join(
            f"{memory(steps[key]):.0f}" if key in steps else "-"
            for key in ("ours", "ours foreach", "torch foreach")
        ),
        *(
            [f"{times['ours fused']:.2f}" if "ours fused" in times else "-"]
            if device == "cuda"
            else []
        ),
    ]
    print("| " + " | ".join(cells) + " |", flush=True)


def report_features(shapes, device, rounds):
    def ours(dtype, **options):
        return xla_optim.AdamW(parameters(shapes, device, dtype), **options).step

    theirs = torch.optim.AdamW(parameters(shapes, device), fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(theirs.param_groups[0]["params"], 1.0)
        theirs.step()

    narrow = {
        "the default rounding": {},
        "rounding=kahan": {"rounding": "kahan"},
        "master_weights": {"master_weights": True},
    }
    steps = {
        "fused": torch.optim.AdamW(parameters(shapes, device), fused=True).step,
        "torch clips": clip_and_step,
        "we clip": ours(torch.float32, max_grad_norm=1.0),
        **{title: ours(torch.bfloat16, **options) for title, options in narrow.items()},
    }
    times = median_ms(steps, rounds, device)
    ratio = times["torch clips"] / times["we clip"]
    print(f"\n{ratio:5.2f}x  clip_grad_norm_ and torch's fused AdamW / ours with max_grad_norm")
    for title in narrow:
        ratio = times[title] / times["fused"]
        print(f"{ratio:5.2f}x  our bfloat16 AdamW with {title} / torch's fused float32 AdamW")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(optimizers.BY_NAME), metavar="OPTIMIZER")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument(
        "--tests", action="store_true", help="run tests/backends/test_cuda.py first"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        print("skipped: no CUDA GPU on this machine")
        return 0
    status = 0
    if args.tests:
        root = Path(__file__).parents[1]
        status = subprocess.call(
            [sys.executable, "-m", "pytest", "-q", "tests/backends/test_cuda.py"], cwd=root
        )
    hardware = (
        torch.cuda.get_device_name()
        if args.device == "cuda"
        else f"CPU, {torch.get_num_threads()} threads"
    )
    titles = [
        "optimizer",
        "back end",
        "ms",
        "ours / limit",
        "best peer / ours",
        "foreach: torch / ours",
        "extra MB: ours / our foreach / torch's foreach",
    ]
    titles += ["fused=True ms"] * (args.device == "cuda")
    for key in args.sets:
        print(f"\n{key} set on {hardware}, torch {torch.__version__}\n")
        print("| " + " | ".join(titles) + " |\n" + "|---" * len(titles) + "|")
        rounds = 21 if key == "large" else 100
        for name in args.names:
            # A CPU takes seconds for one step of Muon's matrix products on the large set.
            if "Muon" not in name or (key, args.device) != ("large", "cpu"):
                report(name, SETS[key], args.device, rounds)
        if "AdamW" in args.names:
            report_features(SETS[key], args.device, rounds)
    return status


if __name__ == "__main__":
    sys.exit(main())

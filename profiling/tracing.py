"""The whole tracing comparison on the reference model, and the README's chart.

Each mode runs in its own process: stock, functionalization off, torch's switch, our shim,
syncfree and ours.
"""

import argparse
import functools
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from xla_optim.tools.bench import comparison, modes
from xla_optim.tools.cli.bench import table

BARS = {
    "torch": "torch.optim.Adam",
    "unfunctionalized": "… functionalization off (unsafe)",
    "torch_switch": "… torch's switch (unsafe)",
    "shim": "… xla_optim's shim",
    "syncfree": "torch_xla syncfree.Adam",
    "ours": "xla_optim.Adam",
}


def draw(result, path):
    keys = [key for key in BARS if key in result["rows"]]
    times = [result["rows"][key]["step_ms"] for key in keys]
    figure, axes = plt.subplots(figsize=(7.5, 2.7), layout="constrained")
    colours = ["#1f6feb" if key in ("shim", "ours") else "#9aa4b2" for key in keys]
    bars = axes.barh([BARS[key] for key in keys], times, color=colours)
    axes.bar_label(bars, [f"{time:.1f} ms" for time in times], padding=4)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.15 * max(times))
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    title = "Host time of step(), 200 tensors, XLA:{hardware}, torch_xla {torch_xla}"
    axes.set_title(title.format(**result), loc="left", fontsize=10)
    figure.savefig(path, dpi=130)


def medians(runs):
    """One result in which every figure is the median over the runs."""
    first = runs[0]
    if isinstance(first, dict):
        return {key: medians([run[key] for run in runs]) for key in first}
    return first if isinstance(first, str) else statistics.median_low(runs)


def report(runs, chart):
    print(table(medians(runs)), end="\n\n")
    for title in runs[0]["ratios"]:
        ratios = [run["ratios"][title] for run in runs]
        print(f"{min(ratios):7.2f}x to {max(ratios):6.2f}x  {title}")
    draw(medians(runs), chart)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("tracing.png"))
    parser.add_argument("--runs", type=int, default=3, help="how often to repeat it all")
    args = parser.parse_args()
    chosen = modes.for_optimizer("Adam", extended=True)
    progress = functools.partial(print, file=sys.stderr)
    runs = [comparison.compare(chosen, "reference", 12, progress) for _ in range(args.runs)]
    report(runs, args.chart)

"""The whole tracing comparison on the reference model, and the README's chart.

Each mode runs in its own process: stock, functionalization off, torch's switch, our shim,
syncfree and ours.
"""

import argparse
import sys
from pathlib import Path

import matplotlib.pyplot as plt

from xla_optim.bench import comparison, modes
from xla_optim.cli.bench import table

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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, default=Path("tracing.png"))
    parser.add_argument("--turns", type=int, default=12)
    args = parser.parse_args()
    chosen = modes.for_optimizer("Adam", extended=True)
    found = comparison.compare(chosen, "reference", args.turns, lambda x: print(x, file=sys.stderr))
    print(table(found))
    draw(found, args.chart)

"""``xla-optim bench``."""

import argparse
import json
import sys
from typing import Any

from xla_optim import optimizers
from xla_optim.bench import comparison, models, modes
from xla_optim.compat import xla_runtime

_COLUMNS = (
    ("step() ms", "step_ms", ".2f"),
    ("sync() ms", "sync_ms", ".2f"),
    ("host ms", "host_ms", ".1f"),
    ("run ms", "run_ms", ".1f"),
    ("whole ms", "whole_ms", ".1f"),
    ("compiles", "compiles", "d"),
    ("compile s", "compile_s", ".1f"),
    ("host reads", "host_reads", "d"),
    ("inputs/param", "inputs_per_param", ".2f"),
    ("peak MB", "peak_mb", ".0f"),
    ("weight diff", "weight_difference", ".0e"),
)
_LEGEND = """\
host: forward, backward, step() and sync(). run: the compiled program. whole: until it is done.
Times are medians per step. Counts cover the run. weight diff: the largest, against torch.optim."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    spelled = {name.lower(): name for name in optimizers.BY_NAME}
    parser.add_argument(
        "--optimizer",
        default="Adam",
        type=lambda text: spelled.get(text.lower(), text),
        choices=[*optimizers.BY_NAME, "all"],
        metavar="NAME",
        help="the optimizer to compare with its peers, or `all` to compare ours (default: Adam)",
    )
    parser.add_argument("--model", default="reference", choices=models.NAMES)
    parser.add_argument("--quick", action="store_true", help="fewer steps and fewer rows")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    problem = xla_runtime.version_mismatch()
    if xla_runtime.installed_version() is None:
        problem = "it needs torch_xla. Install xla-optim with its `xla` extra."
    if problem:
        print(f"xla-optim bench: {problem}", file=sys.stderr)
        return 2
    is_reference = args.model == "reference"
    if args.optimizer == "all":
        chosen = modes.all_of_ours()
    else:
        chosen = modes.for_optimizer(
            args.optimizer, extended=args.model in models.TRAINED and not args.quick
        )
    if args.quick:
        chosen = [mode for mode in chosen if mode.library != "none"]
    turns = 3 if args.quick else 12 if is_reference else 5
    try:
        result = comparison.compare(chosen, args.model, turns, lambda x: print(x, file=sys.stderr))
    except comparison.BenchError as error:
        print(f"xla-optim bench: {error}", file=sys.stderr)
        return 1
    print(json.dumps(result, indent=2) if args.json else table(result))
    return 0


def table(result: dict[str, Any]) -> str:
    cells = [["", *(title for title, _, _ in _COLUMNS)]]
    for row in result["rows"].values():
        figures = (format(row[key], form) if key in row else "-" for _, key, form in _COLUMNS)
        cells.append([row["label"], *figures])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
        for label, *figures in cells
    ]
    ratios = [f"{ratio:7.2f}x  {title}" for title, ratio in result["ratios"].items()]
    heading = (
        "{model} model on XLA:{hardware}, torch {torch}, torch_xla {torch_xla}, {steps} steps"
    ).format(**result)
    return "\n".join([heading, "", *lines, "", *ratios, "", _LEGEND])

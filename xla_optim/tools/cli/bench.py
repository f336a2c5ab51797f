"""``xla-optim bench``."""

import argparse
import importlib.util
import json
import sys
from typing import Any

from xla_optim import optimizers
from xla_optim.compat import xla_runtime
from xla_optim.tools.bench import comparison, models, modes
from xla_optim.tools.cli.devices import NO_ACCELERATOR, describe_xla
from xla_optim.tools.profiler.text import aligned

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
Times are medians per step. Counts cover the run. weight diff: the largest, against torch.optim.
A ratio that ends in "/ ours" favours us above 1, and one that starts with "ours /" below 1."""

_WHOLE_STEP_COLUMNS = (
    ("host ms", "host_ms", ".1f"),
    ("host CPU ms", "host_cpu_ms", ".1f"),
    ("run ms", "run_ms", ".1f"),
    ("whole ms", "whole_ms", ".1f"),
    ("first step s", "first_step_s", ".1f"),
    ("compiles", "compiles_per_step", ".3g"),
    ("host reads", "host_reads_per_step", ".3g"),
    ("launches", "launches_per_step", ".3g"),
    ("peak MB", "peak_mb", ".0f"),
    ("weight diff", "weight_difference", ".0e"),
)
_WHOLE_STEP_LEGEND = """\
host: forward, backward, step(), zero_grad() and sync(). host CPU: the same, less any waiting.
run: the compiled programs. whole: until they are done. first step: with tracing and compiling.
Times are medians, and counts are means, per step once warm.
weight diff: the largest, against torch.optim. It is large if the dropout masks differ."""


class _ChooseOptimizer(argparse.Action):
    """Notes that the user chose, since the default depends on the model."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, values: object, flag: object = None
    ) -> None:
        namespace.optimizer, namespace.optimizer_was_chosen = values, True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    spelled = {name.lower(): name for name in optimizers.BY_NAME}
    parser.set_defaults(optimizer_was_chosen=False)
    parser.add_argument(
        "--optimizer",
        action=_ChooseOptimizer,
        default="Adam",
        type=lambda text: spelled.get(text.lower(), text),
        choices=[*optimizers.BY_NAME, "all"],
        metavar="NAME",
        help="the optimizer to compare with its peers, or `all` to compare ours "
        "(default: Adam, or AdamW for the transformers models)",
    )
    parser.add_argument("--model", default="reference", choices=models.NAMES)
    parser.add_argument("--quick", action="store_true", help="fewer steps and fewer rows")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    if problem := _installation_problem(args.model):
        print(f"xla-optim bench: {problem}", file=sys.stderr)
        return 2
    turns = 3 if args.quick else 12 if args.model in ("reference", "llama") else 5
    try:
        result = comparison.compare(
            _contenders(args),
            args.model,
            turns,
            lambda message: print(message, file=sys.stderr),
            cpu_time=args.model in models.TRANSFORMERS,
        )
    except comparison.BenchError as error:
        print(f"xla-optim bench: {error}", file=sys.stderr)
        return 1
    print(json.dumps(result, indent=2) if args.json else table(result))
    return 0


def _installation_problem(model: str) -> str | None:
    if xla_runtime.installed_version() is None:
        return "it needs torch_xla. Install xla-optim with its `xla` extra."
    needed = models.TRAINED[model].packages if model in models.TRAINED else ()
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        return (
            f"--model {model} needs {' and '.join(missing)}. "
            f"Run `pip install {' '.join(missing)}`, "
            "or install xla-optim with its `integrations` extra."
        )
    if xla_runtime.version_mismatch():
        try:
            xla_runtime.bindings()
        except RuntimeError as error:
            return str(error)
    return None


def _contenders(args: argparse.Namespace) -> list[modes.Mode]:
    if args.optimizer == "all":
        return modes.all_of_ours()
    if args.model in models.TRANSFORMERS:
        return modes.for_whole_step(args.optimizer if args.optimizer_was_chosen else "AdamW")
    extended = args.model in models.TRAINED and not args.quick
    chosen = modes.for_optimizer(args.optimizer, extended=extended)
    return [mode for mode in chosen if not (args.quick and mode.key == "none")]


def table(result: dict[str, Any]) -> str:
    is_whole_step = result["model"] in models.TRANSFORMERS
    columns = _WHOLE_STEP_COLUMNS if is_whole_step else _COLUMNS
    legend = _WHOLE_STEP_LEGEND if is_whole_step else _LEGEND
    cells = [["", *(title for title, _, _ in columns)]]
    for row in result["rows"].values():
        figures = (format(row[key], form) if key in row else "-" for _, key, form in columns)
        cells.append([row["label"], *figures])
    ratios = [f"{ratio:7.2f}x  {title}" for title, ratio in result["ratios"].items()]
    heading = (
        "{model} model on XLA:{hardware}, torch {torch}, torch_xla {torch_xla}, {steps} steps"
    ).format(**result)
    where = [f"Ran on {describe_xla(result['hardware'])}."]
    where += [NO_ACCELERATOR] if result["hardware"] == "CPU" else []
    return "\n".join([heading, "", *aligned(cells), "", *ratios, "", legend, "", *where])

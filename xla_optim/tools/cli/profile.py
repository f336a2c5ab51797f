"""``xla-optim profile``: runs a training script under the profiler.

Unlike `run`, it keeps the script in this process, so that it can report however the script ends.
"""

import argparse
import json
import os
import shlex
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest import mock

from xla_optim.swap import activation
from xla_optim.tools.cli import run as run_command
from xla_optim.tools.cli.streams import Streams
from xla_optim.tools.profiler import remedies
from xla_optim.tools.profiler.page import render_page
from xla_optim.tools.profiler.perfetto import render_trace
from xla_optim.tools.profiler.recorder import Recorder
from xla_optim.tools.profiler.replicas import profile_replicas
from xla_optim.tools.profiler.report import Report
from xla_optim.tools.profiler.script import exiting_on_signals, run_main
from xla_optim.tools.profiler.session import DEFAULT_WARMUP, profile_into

_FAULTS = ("sync", "recompile", "fallback")
_FOUND_FAULT, _CANNOT_PROFILE = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_command.add_arguments(parser)
    add = parser.add_argument
    add("--swap", action="store_true", help="use our optimizers and the shim, as `run` does")
    add("--steps", type=_at_least(1), metavar="N", help="stop after N steps, warm-up included")
    add(
        "--warmup",
        type=_at_least(0),
        default=DEFAULT_WARMUP,
        metavar="N",
        help="how many first steps may compile and are not timed (default: %(default)s)",
    )
    add("--json", action="store_true", help="print JSON, and send the script's output to stderr")
    add("--html", type=_output_file, metavar="FILE", help="also write a self-contained page")
    add("--trace", type=_output_file, metavar="FILE", help="also write a trace for Perfetto")
    add(
        "--fail-on",
        type=_faults,
        action="extend",
        default=[],
        metavar="KINDS",
        help=f"exit with 1 on findings of these kinds: any of {','.join(_FAULTS)}",
    )


def run(args: argparse.Namespace) -> int:
    argv, streams = run_command.script_argv(args), Streams()
    words = ["-m", *argv] if args.is_module else argv
    main, process, profiling = Report(), os.getpid(), ExitStack()
    reports: list[Report] = []
    recorder = Recorder(args.warmup, lambda done: done == args.steps or bool(signalled))
    recorder.on_stop_ignored = lambda: os._exit(0)

    def finish_then_exit(status: int, exit_now: Callable[[int], None] = os._exit) -> None:
        if os.getpid() == process:  # A forked child has no report.
            profiling.close()
            status = finish(status)
        exit_now(status)

    def finish(exit_code: int) -> int:
        if main.steps or not reports:
            reports.insert(0, main)
        exit_code = signalled[0] if signalled and not exit_code else exit_code
        command, written = shlex.join(words), True
        if args.html:
            written &= _write_file(args.html, render_page(reports, command), streams)
        if args.trace:
            written &= _write_file(args.trace, json.dumps(render_trace(reports)), streams)
        if args.json:
            replicas = [report.to_dict() for report in reports]
            whole = {"command": command, "exit_code": exit_code, "reports": replicas}
            streams.print(json.dumps(whole, indent=2))
        else:
            streams.print("\n".join(f"\n{report}" for report in reports))
        exit_code = exit_code or _verdict(args.fail_on, reports, streams)
        return exit_code or (0 if written else _CANNOT_PROFILE)

    if args.swap or args.capture or args.option:
        run_command.export_settings(args)
        activation.swap_optimizers()
    with (
        mock.patch.object(remedies, "program", words),
        exiting_on_signals() as signalled,
        streams.reserving_stdout() if args.json else nullcontext(),
        profile_replicas(reports, args.warmup, args.steps),
        mock.patch.object(os, "_exit", finish_then_exit),
        profiling,
    ):
        profiling.enter_context(profile_into(main, recorder))
        exit_code = run_main(argv, args.is_module)
    return finish(exit_code)


def _verdict(faults: list[str], reports: list[Report], streams: Streams) -> int:
    if faults and not all(report.used_xla and report.steady.steps for report in reports):
        streams.notify("--fail-on cannot judge a run with no XLA step after the warm-up")
        return _CANNOT_PROFILE
    found = {finding.kind for report in reports for finding in report.findings}
    if failed := [fault for fault in _FAULTS if fault in faults and fault in found]:
        streams.notify(f"failing on {', '.join(failed)}")
        return _FOUND_FAULT
    return 0


def _write_file(path: Path, content: str, streams: Streams) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)  # The script may have deleted it.
        path.write_text(content, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        streams.notify(f"cannot write {path}: {error.strerror}")
        return False
    streams.notify(f"wrote {path}")
    return True


def _at_least(minimum: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {minimum} up")
        return int(text)

    return parse


def _faults(text: str) -> list[str]:
    faults = [name.strip() for name in text.split(",")]
    for name in faults:
        if name not in _FAULTS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(_FAULTS)}")
    return faults


def _output_file(text: str) -> Path:
    """Checks the path before a long run, and makes it absolute in case the script moves."""
    path = Path(text).absolute()
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"{text!r} is a script: name the file to write first")
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {text!r}")
    return path

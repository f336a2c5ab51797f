"""``xla-optim profile``: runs a training script under the profiler."""

import argparse
import json
import os
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from xla_optim import swap
from xla_optim.tools.cli import program
from xla_optim.tools.cli import run as run_command
from xla_optim.tools.cli.streams import Streams
from xla_optim.tools.profiler.page import render_page
from xla_optim.tools.profiler.perfetto import render_trace
from xla_optim.tools.profiler.replicas import profile_replicas
from xla_optim.tools.profiler.report import Report
from xla_optim.tools.profiler.script import as_main_program, run_main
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
    chosen, streams = program.read(args), Streams()
    main = Report()
    reports: list[Report] = []

    def finish(exit_code: int) -> int:
        if main.steps or not reports:
            reports.insert(0, main)
        exit_code = signalled[0] if signalled and not exit_code else exit_code
        return _Output(args, streams, reports).write(shlex.join(chosen.words), exit_code)

    if args.swap or args.capture or args.option:
        run_command.apply_arguments(args)
        swap.swap_optimizers()
    with (
        as_main_program(*chosen) as signalled,
        streams.reserving_stdout() if args.json else nullcontext(),
        profile_replicas(reports, args.warmup, args.steps),
        profile_into(
            main,
            args.warmup,
            lambda done: done == args.steps or bool(signalled),
            before_exit=finish,
        ),
    ):
        exit_code = run_main(chosen.target, chosen.is_module)
    return finish(exit_code)


class _Output:
    def __init__(self, args: argparse.Namespace, streams: Streams, reports: list[Report]) -> None:
        self._args, self._streams, self._reports = args, streams, reports

    def write(self, command: str, exit_code: int) -> int:
        """Returns the command's exit code."""
        args, reports, written = self._args, self._reports, []
        if args.html:
            written.append(self._write_file(args.html, render_page(reports, command)))
        if args.trace:
            written.append(self._write_file(args.trace, json.dumps(render_trace(reports))))
        if args.json:
            replicas = [report.to_dict() for report in reports]
            whole = {"command": command, "exit_code": exit_code, "reports": replicas}
            self._streams.print(json.dumps(whole, indent=2))
        else:
            self._streams.print("\n".join(f"\n{report}" for report in reports))
        return exit_code or self._verdict() or (0 if all(written) else _CANNOT_PROFILE)

    def _verdict(self) -> int:
        if not (faults := self._args.fail_on):
            return 0
        if not all(report.used_xla and report.steady.steps for report in self._reports):
            self._say("--fail-on cannot judge a run with no XLA step after the warm-up")
            return _CANNOT_PROFILE
        found = {finding.kind for report in self._reports for finding in report.findings}
        if failed := [fault for fault in _FAULTS if fault in faults and fault in found]:
            self._say(f"failing on {', '.join(failed)}")
            return _FOUND_FAULT
        return 0

    def _write_file(self, path: Path, content: str) -> bool:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)  # The script may have deleted it.
            path.write_text(content, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            self._say(f"cannot write {path}: {error.strerror}")
            return False
        self._say(f"wrote {path}")
        return True

    def _say(self, message: str) -> None:
        self._streams.print(f"xla-optim profile: {message}", error=True)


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
    """Checked before the run, which may be long, and absolute, as the script may change folder."""
    path = Path(text).absolute()
    if path.suffix == ".py":
        raise argparse.ArgumentTypeError(f"{text!r} is a script: name the file to write first")
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in an existing folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"no permission to write {text!r}")
    return path

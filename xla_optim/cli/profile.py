"""``xla-optim profile``: runs a training script under the profiler."""

import argparse
import importlib.util
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path

from xla_optim.profiler.page import render_page
from xla_optim.profiler.perfetto import render_trace
from xla_optim.profiler.replicas import profile_replicas
from xla_optim.profiler.report import Report
from xla_optim.profiler.script import as_main_program, run_main
from xla_optim.profiler.session import DEFAULT_WARMUP, profile_into
from xla_optim.profiler.text import render_text

_FAULTS = ("sync", "recompile", "fallback")
_FOUND_FAULT, _CANNOT_PROFILE = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Otherwise one of the script's own options could be taken for the start of one of these.
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments ...]"
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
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
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")


def run(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        return _refuse("name a script to run, or a module after -m")
    target, *arguments = program
    main = Report()
    reports: list[Report] = []
    with as_main_program(target, arguments, args.is_module):
        if args.is_module and not _module_exists(target):
            return _refuse(f"no module named {target!r}")
        if not args.is_module and not os.path.isfile(target):
            return _refuse(f"no such script: {target!r}")
        with (
            _stdout_to_stderr() if args.json else nullcontext(),
            profile_replicas(reports, args.warmup, args.steps),
            profile_into(main, args.warmup, lambda done: done == args.steps),
        ):
            exit_code = run_main(target, args.is_module)
    if main.steps or not reports:
        reports.insert(0, main)

    command = shlex.join(["-m", *program] if args.is_module else program)
    written = _write_files(args, reports, command)
    if args.json:
        replicas = [report.to_dict() for report in reports]
        print(
            json.dumps({"command": command, "exit_code": exit_code, "reports": replicas}, indent=2)
        )
    else:
        print("".join(f"\n{render_text(report)}\n" for report in reports), end="")
    return exit_code or _verdict(reports, args.fail_on) or (0 if written else _CANNOT_PROFILE)


def _verdict(reports: list[Report], faults: list[str]) -> int:
    if not faults:
        return 0
    if not all(report.used_xla and report.steady.steps for report in reports):
        return _refuse("--fail-on cannot judge a run with no XLA step after the warm-up")
    found = {finding.kind for report in reports for finding in report.findings}
    if failed := [fault for fault in _FAULTS if fault in faults and fault in found]:
        _say(f"failing on {', '.join(failed)}")
        return _FOUND_FAULT
    return 0


def _write_files(args: argparse.Namespace, reports: list[Report], command: str) -> bool:
    outputs = []
    if args.html:
        outputs.append((args.html, render_page(reports, command)))
    if args.trace:
        outputs.append((args.trace, json.dumps(render_trace(reports))))
    written = True
    for path, content in outputs:
        try:
            path.write_text(content, encoding="utf-8", errors="backslashreplace")
            _say(f"wrote {path}")
        except OSError as error:
            _say(f"cannot write {path}: {error.strerror}")
            written = False
    return written


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Redirect the descriptor too: native code and replica processes write to it directly."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _module_exists(name: str) -> bool:
    # Only the top level: looking deeper would run the package's code before the profile starts.
    top_level = name.partition(".")[0]
    return bool(top_level) and importlib.util.find_spec(top_level) is not None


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


def _say(message: str) -> None:
    sys.stdout.flush()
    print(f"xla-optim profile: {message}", file=sys.stderr)


def _refuse(message: str) -> int:
    _say(message)
    return _CANNOT_PROFILE

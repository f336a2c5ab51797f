"""``xla-optim run``: becomes `python`, with our optimizers in place of the script's."""

import argparse
import importlib.machinery
import importlib.util
import os
import sys
from typing import NoReturn

from xla_optim.swap import activation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Otherwise one of the script's own options could be taken for the start of one of ours.
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments ...]"
    parser.set_defaults(refuse=parser.error)
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    add("--capture", action="store_true", help="also capture the model that the script trains")
    add(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="turn on one of our options, such as rounding=stochastic",
    )


def run(args: argparse.Namespace) -> NoReturn:
    argv = script_argv(args)
    export_settings(args)
    # torchrun starts its workers with -u.
    flags = ["-u"] * bool(getattr(sys.stdout, "write_through", False))
    os.execv(sys.executable, [sys.executable, *flags, "-m" if args.is_module else "--", *argv])


def script_argv(args: argparse.Namespace) -> list[str]:
    """The script or module, which must exist, followed by its arguments."""
    argv: list[str] = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not argv:
        args.refuse("name a script to run, or a module after -m")
    if args.is_module and not _module_exists(argv[0]):
        args.refuse(f"no module named {argv[0]!r}")
    if not args.is_module and not os.path.isfile(argv[0]):
        args.refuse(f"no such script: {argv[0]!r}")
    return argv


def export_settings(args: argparse.Namespace) -> None:
    """Puts the flags into the environment, which the script and its workers inherit."""
    try:
        activation.export_settings(capture=args.capture, texts=args.option)
    except ValueError as error:
        args.refuse(str(error))


def _module_exists(name: str) -> bool:
    # Only the top level: looking deeper would run the package's code.
    top_level = name.partition(".")[0]
    return bool(top_level) and bool(
        importlib.machinery.PathFinder.find_spec(top_level, [os.getcwd()])
        or importlib.util.find_spec(top_level)
    )

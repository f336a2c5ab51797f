"""The script or module that `run` and `profile` are given, with its own arguments."""

import argparse
import importlib.machinery
import importlib.util
import os
from typing import NamedTuple


class Program(NamedTuple):
    target: str
    arguments: list[str]
    is_module: bool

    @property
    def words(self) -> list[str]:
        """As they would follow `python`."""
        return [*["-m"] * self.is_module, self.target, *self.arguments]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Otherwise one of the script's own options could be taken for the start of one of ours.
    parser.allow_abbrev = False
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments ...]"
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help="the script or module, and its arguments")
    parser.set_defaults(refuse=parser.error)


def read(args: argparse.Namespace) -> Program:
    words = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not words:
        args.refuse("name a script to run, or a module after -m")
    target, *arguments = words
    if args.is_module and not _module_exists(target):
        args.refuse(f"no module named {target!r}")
    if not args.is_module and not os.path.isfile(target):
        args.refuse(f"no such script: {target!r}")
    return Program(target, arguments, args.is_module)


def _module_exists(name: str) -> bool:
    # Only the top level: looking deeper would run the package's code.
    top_level = name.partition(".")[0]
    return bool(top_level) and bool(
        importlib.machinery.PathFinder.find_spec(top_level, [os.getcwd()])
        or importlib.util.find_spec(top_level)
    )

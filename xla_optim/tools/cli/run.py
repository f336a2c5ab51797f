"""``xla-optim run``: becomes `python`, with our optimizers in place of the script's."""

import argparse
import os
import sys
from typing import NoReturn

from xla_optim import swap
from xla_optim.tools.cli import program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    program.add_arguments(parser)
    add = parser.add_argument
    add("--capture", action="store_true", help="also capture the model that the script trains")
    add(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="turn on one of our options, such as rounding=stochastic",
    )


def apply_arguments(args: argparse.Namespace) -> None:
    """Through the environment, which the script and its workers inherit."""
    try:
        swap.export_settings(capture=args.capture, texts=args.option)
    except ValueError as error:
        args.refuse(str(error))


def run(args: argparse.Namespace) -> NoReturn:
    chosen = program.read(args)
    apply_arguments(args)
    # torchrun starts its workers with -u.
    flags = ["-u"] * bool(getattr(sys.stdout, "write_through", False))
    end_of_flags = [] if chosen.is_module else ["--"]
    os.execv(sys.executable, [sys.executable, *flags, *end_of_flags, *chosen.words])

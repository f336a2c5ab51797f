"""``xla-optim run``: becomes `python`, with our optimizers in place of the script's."""

import argparse
import os
import sys
from typing import NoReturn

from xla_optim import swap
from xla_optim.cli import program

add_arguments = program.add_arguments


def run(args: argparse.Namespace) -> NoReturn:
    chosen = program.read(args)
    swap.reach_child_processes()
    # torchrun starts its workers with -u.
    flags = ["-u"] * bool(getattr(sys.stdout, "write_through", False))
    end_of_flags = [] if chosen.is_module else ["--"]
    os.execv(sys.executable, [sys.executable, *flags, *end_of_flags, *chosen.words])

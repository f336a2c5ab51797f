"""The ``xla-optim`` command."""

import argparse
from collections.abc import Sequence

from xla_optim import __version__
from xla_optim.tools.cli import bench, doctor, profile, run

_COMMANDS = {
    bench: "compare the optimizers with torch.optim and syncfree on the XLA device",
    doctor: "check the installation and show which back ends it would use",
    run: "run an unchanged script with our optimizers in place of torch.optim's",
    profile: "run a training script and report where its host time goes",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xla-optim", description="Tools for xla_optim.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="command")
    for module, summary in _COMMANDS.items():
        name = module.__name__.rpartition(".")[2]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(run_command=module.run)
    args = parser.parse_args(argv)
    return int(args.run_command(args))

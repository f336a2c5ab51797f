"""``xla-optim doctor``."""

import argparse
import platform

import torch

from xla_optim import __version__, config, optimizers, patches, shim
from xla_optim.build_cache import BuildError
from xla_optim.compat import xla_runtime
from xla_optim.tools.cli import check
from xla_optim.tools.cli.devices import NO_ACCELERATOR, describe_xla, outside_xla

# One of each kind: with an ATen kernel, element-wise, and with reductions.
_EXAMPLES = ("AdamW", "NAdam", "Adafactor")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--check",
        action="store_true",
        help="train with every optimizer and feature on each device, and compare with float64",
    )
    parser.epilog = "It also builds the shim. The exit status is 1 if something needs mending."


def run(args: argparse.Namespace) -> int:
    xla_version, problems = xla_runtime.installed_version(), []
    _show("xla_optim", __version__)
    _show("python", platform.python_version())
    _show("torch", str(torch.__version__))
    _show("torch_xla", xla_version or "not installed")

    devices = outside_xla()
    has_accelerator = len(devices) > 1
    if xla_version:
        try:
            devices[xla_runtime.default_device()] = describe_xla(xla_runtime.hardware())
            has_accelerator |= xla_runtime.hardware() != "CPU"
        except (ImportError, RuntimeError) as error:
            problems.append(f"torch_xla does not start: {error}")
    for device, description in devices.items():
        _show(f"device {device.type}", description)
    for device in devices:
        for name in _EXAMPLES:
            _show(f"{name} on {device.type}", _backend(name, device))

    try:
        built = f"built at {shim.build()}"
    except BuildError as error:
        built = f"not built: {error}"
    _show("shim", f"{'on' if shim.is_enabled() else 'off'}, {built}")
    _show("cache", str(config.cache_dir()))
    _show("settings", " ".join(f"{name}={x}" for name, x in config.settings().items()) or "none")
    print("\nWhat xla_optim changes in other libraries, and when:")
    for patch in patches.Patch:
        what, when, _ = patch.value
        print(f"  {what}: {when}{' (applied here)' * (patch in patches.applied)}")
    if args.check:
        print()
        for line in check.check(list(devices), problems):
            print(line, flush=True)
        print(f"\n{check.LEGEND}")
    print(f"\nRan on {' and '.join(devices.values())}.")
    if not has_accelerator:
        print(NO_ACCELERATOR)
    problems += config.unsafe_switches()
    for problem in problems:
        print(f"warning: {problem}")
    return 1 if problems else 0


def _backend(name: str, device: torch.device) -> str:
    param = torch.zeros(2, 2).to(device).requires_grad_()
    try:
        (choice,) = optimizers.BY_NAME[name]([param]).backends()
    except RuntimeError as error:
        return f"none ({error})"
    return f"{choice.backend} ({choice.reason})"


def _show(title: str, text: str) -> None:
    print(f"{title:<19}{text}")

"""Reads torch_xla's counters and metrics, which cover the whole process."""

import sys

from xla_optim.compat.xla_runtime import bindings

CAPTURED_NODES = "CapturedNode"  # Our own counter, of the nodes that capture adds.


def are_available() -> bool:
    """False until the program itself has imported torch_xla."""
    return "torch_xla.core.xla_model" in sys.modules


def count(name: str) -> int:
    return bindings()._xla_counter_value(name) or 0


def samples(name: str) -> tuple[int, float]:
    """The number of a metric's samples, and their sum. It is slow, since torch_xla copies them."""
    number, total, _ = bindings()._xla_metric_data(name) or (0, 0.0, ())
    return number, total


def fallbacks() -> dict[str, int]:
    """How often each op has fallen back to the CPU. Ops with a count of 0 are left out."""
    return {name: count(name) for name in bindings()._get_executed_fallback_ops()}


def host_work() -> int:
    """Changes whenever a value is read from a device, or an op falls back to the CPU."""
    return samples("TransferFromDeviceTime")[0] + sum(fallbacks().values())

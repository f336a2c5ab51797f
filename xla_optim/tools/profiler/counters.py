"""Reads torch_xla's counters as host reads, fallbacks, compiles and executions."""

import sys
from dataclasses import dataclass, field
from typing import Any

import torch

from xla_optim.compat import xla_counters, xla_runtime

# torch_xla implements `.item()` as a CPU fallback of this op. To a user it is a host read.
_SCALAR_READ = "aten::_local_scalar_dense"


def xla_metrics() -> Any:
    """torch_xla's metrics module, or None while the program has not imported torch_xla."""
    if "torch_xla.core.xla_model" not in sys.modules:
        return None
    import torch_xla.debug.metrics

    return torch_xla.debug.metrics


def trains_on_xla(optimizer: torch.optim.Optimizer) -> bool:
    return any(p.is_xla for group in optimizer.param_groups for p in group["params"])


def gradient_bytes(optimizer: torch.optim.Optimizer) -> int:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return sum(p.numel() * p.itemsize for p in params if p.is_xla and p.grad is not None)


def runs_eagerly() -> bool:
    """Whether torch_xla executes each op at once, and so needs no sync."""
    return xla_metrics() is not None and xla_runtime.is_eager()


def copy_counts(metrics: Any) -> tuple[int | None, ...]:
    """Cheap counts that change whenever an op moves data to or from the device."""
    count = metrics.counter_value
    return count("xla::_to_cpu"), count("xla::_to_copy"), count("xla::_copy_from")


def traced_ops() -> int:
    """How many ops torch_xla has traced. It copies samples, so ask only once a step."""
    metrics = xla_metrics()
    data = metrics and metrics.metric_data("LazyTracing")
    return int(data[0]) if data else 0


@dataclass
class Events:
    """What happened between two readings of a `Meter`."""

    host_reads: int = 0
    fallbacks: dict[str, int] = field(default_factory=dict)
    compiles: int = 0
    own_compiles: int = 0  # Those among them that are xla_optim's small programs.
    compile_ms: float = 0.0
    executions: int = 0
    dynamo_executions: int = 0
    captured_nodes: int = 0


class Meter:
    """Turns the process-wide running totals into the events since the last reading."""

    def __init__(self) -> None:
        self._totals: dict[str, float] = {}
        self.read()

    def read(self) -> Events:
        metrics = xla_metrics()
        if metrics is None:
            return Events()
        before, self._totals = self._totals, _running_totals(metrics)
        # A total that fell was cleared by the program, so it counts from zero again.
        grown = {
            name: total - before.get(name, 0) if total >= before.get(name, 0) else total
            for name, total in self._totals.items()
        }
        scalar_reads = int(grown.pop(_SCALAR_READ, 0))
        fallbacks = {name: int(n) for name, n in grown.items() if "::" in name and n}
        # A fallback fetches its inputs, and those transfers are not reads of their own.
        copies = 0 if fallbacks else max(int(grown["transfers"]) - scalar_reads, 0)
        return Events(
            host_reads=scalar_reads + copies,
            fallbacks=fallbacks,
            compiles=int(grown["compiles"]),
            own_compiles=int(grown["own_compiles"]),
            compile_ms=grown["compile_ns"] / 1e6,
            executions=int(grown["executions"] + grown["dynamo_executions"]),
            dynamo_executions=int(grown["dynamo_executions"]),
            captured_nodes=int(grown["captured_nodes"]),
        )


def _running_totals(metrics: Any) -> dict[str, float]:
    def samples(name: str) -> tuple[int, float]:
        data = metrics.metric_data(name)
        return (data[0], data[1]) if data else (0, 0.0)

    def count(name: str) -> int:
        return metrics.counter_value(name) or 0

    lazy, eager = samples("CompileTime"), samples("EagerOpCompileTime")
    return {
        "compiles": lazy[0] + eager[0],
        "own_compiles": xla_runtime.own_compiles,
        "compile_ns": lazy[1] + eager[1],
        # Each execution looks its graph up first. ExecuteTime would lag: it is asynchronous.
        "executions": count("CachedCompile") + count("UncachedCompile"),
        "dynamo_executions": samples("RunCachedGraphInputData")[0],
        "captured_nodes": count(xla_counters.CAPTURED_NODES),
        "transfers": samples("TransferFromDeviceTime")[0],
        **{name: count(name) for name in metrics.executed_fallback_ops()},
    }

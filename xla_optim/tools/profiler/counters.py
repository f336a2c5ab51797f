"""Reads torch_xla's counters as host reads, fallbacks, compiles and executions."""

from dataclasses import dataclass, field

from xla_optim.compat import xla_counters, xla_runtime
from xla_optim.compat.xla_counters import count, samples
from xla_optim.tools.profiler.report import Counts

# torch_xla implements `.item()` as a CPU fallback of this op. To a user it is a host read.
_SCALAR_READ = "aten::_local_scalar_dense"


def copy_counts() -> tuple[int, ...]:
    """Cheap counts that change whenever an op moves data to or from the device."""
    return count("xla::_to_cpu"), count("xla::_to_copy"), count("xla::_copy_from")


@dataclass
class Events(Counts):
    """What happened between two readings of a `Meter`."""

    fallbacks_by_op: dict[str, int] = field(default_factory=dict)
    own_compiles: int = 0  # The compiles of xla_optim's own small programs.
    dynamo_executions: int = 0


class Meter:
    """Turns the process-wide running totals into the events since the last reading."""

    def __init__(self) -> None:
        self._totals: dict[str, int] = {}
        self._fallback_ops: dict[str, int] = {}  # Remembered, to notice when they are cleared.
        self.read()
        self.traced_ops()

    def read(self) -> Events:
        if not xla_counters.are_available():
            return Events()
        growth = self._growth
        self._fallback_ops.update(xla_counters.fallbacks())
        fallbacks = {op: n for op in self._fallback_ops if (n := growth(op, count(op)))}
        scalar_reads = fallbacks.pop(_SCALAR_READ, 0)
        transfers = growth("transfers", samples("TransferFromDeviceTime")[0])
        lazy, eager = samples("CompileTime"), samples("EagerOpCompileTime")
        # Each execution looks its graph up first. ExecuteTime would lag: it is asynchronous.
        executions = growth("executions", count("CachedCompile") + count("UncachedCompile"))
        by_dynamo = growth("dynamo executions", samples("RunCachedGraphInputData")[0])
        return Events(
            # A fallback fetches its inputs, and those transfers are not reads of their own.
            host_reads=scalar_reads if fallbacks else max(transfers, scalar_reads),
            fallbacks=sum(fallbacks.values()),
            fallbacks_by_op=fallbacks,
            compiles=growth("compiles", lazy[0] + eager[0]),
            own_compiles=growth("own compiles", xla_runtime.own_compiles),
            compile_ms=growth("compile ns", int(lazy[1] + eager[1])) / 1e6,
            executions=executions + by_dynamo,
            dynamo_executions=by_dynamo,
            captured_nodes=growth("captured nodes", count(xla_counters.CAPTURED_NODES)),
        )

    def traced_ops(self) -> int:
        """Kept out of `read`, because this metric has many samples and so is slow to fetch."""
        total = samples("LazyTracing")[0] if xla_counters.are_available() else 0
        return self._growth("traced ops", total)

    def _growth(self, name: str, total: int) -> int:
        before, self._totals[name] = self._totals.get(name, 0), total
        # A total that fell was cleared by the program, so it counts from zero again.
        return total - before if total >= before else total

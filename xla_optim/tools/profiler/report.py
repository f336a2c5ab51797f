"""What a profile returns: plain data."""

import statistics
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

Kind = Literal[
    "sync", "fallback", "recompile", "tracing", "gradients", "capture", "optimizer", "uncaptured"
]
PHASES = ("forward", "backward", "optimizer", "sync")


@dataclass(kw_only=True)
class Counts:
    """What torch_xla has counted over some stretch of a run."""

    compiles: int = 0
    compile_ms: float = 0.0
    executions: int = 0
    host_reads: int = 0
    fallbacks: int = 0
    captured_nodes: int = 0
    traced_ops: int = 0

    def add(self, other: "Counts") -> None:
        for name in Counts.__dataclass_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


@dataclass
class Totals(Counts):
    """Sums over any number of steps."""

    steps: int = 0


@dataclass
class Step(Counts):
    """Host time and events of one training step. Times exclude the profiler's bookkeeping."""

    number: int
    warmup: bool = False
    probed: bool = False
    forward_ms: float = 0.0
    backward_ms: float = 0.0
    optimizer_ms: float = 0.0
    sync_ms: float = 0.0
    read_ms: float = 0.0  # The part of the phases' times that reads spent waiting.

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.backward_ms + self.optimizer_ms + self.sync_ms


@dataclass(frozen=True)
class Op:
    """One torch op inside `optimizer.step()`, per step, with the line where it costs most."""

    name: str
    calls: int
    total_ms: float
    meta_ms: float
    where: str


@dataclass(frozen=True)
class Finding:
    """A cause of lost time. `file` and `line` are the user's; `origin` is the library's line."""

    kind: Kind
    message: str
    remedy: str
    count: int
    steps: tuple[int, ...] = ()
    file: str | None = None
    line: int | None = None
    origin: str | None = None
    saving_ms: float = 0.0  # A rough estimate of what the remedy saves in a step.


class Span(NamedTuple):
    """An interval of the timeline: a phase of a step, or an op within one."""

    name: str
    step: int
    start_ms: float
    duration_ms: float


@dataclass(init=False, repr=False, eq=False)
class Report:
    """The result of `xla_optim.profile()`, filled in when its block ends."""

    optimizers: list[str]
    used_xla: bool
    steps: list[Step]
    warmup: Totals
    steady: Totals
    ops: list[Op]
    findings: list[Finding]
    advice: list[Finding]
    uncaptured: list[Finding]
    notes: list[str]
    _spans: list[Span]
    replica: int | None = None
    _text: str = "<Report: still profiling>"

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            # An empty report would let `assert not report.findings` pass inside the block.
            if name in self.__dataclass_fields__:
                raise AttributeError(f"report.{name} is ready only after the profile() block ends")
            raise AttributeError(f"'Report' object has no attribute {name!r}")

    @property
    def median_ms(self) -> dict[str, float]:
        """Median host time of each phase and of the whole step; empty if no step was timed."""
        timed = [step for step in self.steps if not step.warmup and not step.probed]
        return {
            name: statistics.median(getattr(step, f"{name}_ms") for step in timed)
            for name in (*PHASES, "total")
            if timed
        }

    @property
    def optimizer_share(self) -> float | None:
        """The part of a step's host time spent in `optimizer.step()`, from 0 to 1."""
        median = self.median_ms
        return median["optimizer"] / sum(median[phase] for phase in PHASES) if median else None

    @property
    def top_finding(self) -> Finding | None:
        """Of the findings and the advice, the one whose remedy should save the most."""
        return max([*self.findings, *self.advice], key=lambda x: x.saving_ms, default=None)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON-ready values."""
        values = {name: x for name, x in asdict(self).items() if not name.startswith("_")}
        return values | {
            "median_ms": self.median_ms,
            "optimizer_share": self.optimizer_share,
            "top_finding": asdict(top) if (top := self.top_finding) else None,
        }

    def __repr__(self) -> str:
        return self._text

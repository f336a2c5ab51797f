"""Divides one thread's time and events into steps and phases."""

import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch

from xla_optim.capturing import obstacles
from xla_optim.optimizer import Optimizer, groups_of
from xla_optim.tools.profiler.counters import (
    Meter,
    gradient_bytes,
    runs_eagerly,
    traced_ops,
    trains_on_xla,
    xla_metrics,
)
from xla_optim.tools.profiler.ledger import Ledger, Transfer
from xla_optim.tools.profiler.probe import Probe
from xla_optim.tools.profiler.recompiles import Hyperparameters, Recompiles, hyperparameters
from xla_optim.tools.profiler.remedies import qualified_name
from xla_optim.tools.profiler.report import Span, Step, Totals
from xla_optim.tools.profiler.schedule import ProbeSchedule
from xla_optim.tools.profiler.sites import Site, current_purpose, current_site
from xla_optim.tools.profiler.tracing import TracingTimes

KEPT_STEPS = 1_000
_KEPT_SPANS = 20_000

# Asked after each step, with the number of steps done.
StopRule = Callable[[int], bool]


class StopRequested(BaseException):
    """Unwinds the profiled script. Not an Exception, so that its handlers let it pass."""


class _Phase(NamedTuple):
    name: str
    site: Site | None = None
    optimizer: type | None = None
    # The frame of `step()`. torch runs no hook when it raises; the frame's end tells.
    frame: FrameType | None = None


class Recorder:
    """A step ends with the first sync after `optimizer.step()` or, without one, when the same
    optimizer steps again. Time outside backward, the optimizer and syncs counts as forward."""

    def __init__(self, warmup: int, should_stop: StopRule | None = None) -> None:
        self.first_steps: list[Step] = []
        self.last_steps: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.phase_spans: deque[Span] = deque(maxlen=_KEPT_SPANS)
        self.op_spans: deque[Span] = deque(maxlen=_KEPT_SPANS)
        self.warmup_totals, self.steady_totals = Totals(), Totals()
        self.ledger, self.recompiles, self.tracing = Ledger(), Recompiles(), TracingTimes()
        self.optimizer_names: dict[str, None] = {}
        self.used_xla = self.used_dynamo = self.shares_process = self.reading = False
        self.open_step = Step(1)
        self.live_gradient_bytes = 0  # At the sync of the last probed step.
        self.other_optimizers: dict[type, None] = {}  # The classes that are not ours.
        self.optimizer_clips = False
        self.earlier_obstacles = set(obstacles.reported)
        # Called in place of the next update, if the script has caught `StopRequested`.
        self.on_stop_ignored: Callable[[], None] = lambda: None

        self._warmup, self._should_stop = warmup, should_stop
        self._schedule = ProbeSchedule(warmup)
        self._meter, self._traced_ops = Meter(), traced_ops()
        self._phases = [_Phase("forward")]
        self._probe: Probe | None = None
        self._step_counts = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._stepped: dict[int, torch.optim.Optimizer] = {}
        self._own_compiles, self._is_stopping = 0, False
        self._settings: Hyperparameters = {}
        self._synced = self._last_synced = False
        # The timeline's clock stands still during bookkeeping: its zero moves forward instead.
        self._zero = self._paused_at = time.perf_counter()
        self._phase_start = 0.0
        self._span_start = self._zero  # Spans keep the machine's clock, which replicas share.

    @property
    def stepping(self) -> type | None:
        """The class of the optimizer whose own code is running."""
        return self._phases[-1].optimizer

    def start(self) -> None:
        with self._off_the_clock():
            self._plan_probe()

    def finish(self) -> None:
        with self._off_the_clock():
            # In a loop that syncs, a step without its sync is cut short, not whole.
            cut_short = self._last_synced or any(phase.optimizer for phase in self._phases)
            self._end_segment()
            if self._stepped and not cut_short:
                self._close_step()
            self._drop_probe()
            del self._phases[1:]

    def enter(self, phase: str) -> None:
        with self._off_the_clock():
            self._end_segment()
            self._phases.append(_Phase(phase, current_site() if phase == "backward" else None))

    def leave(self, *, synced: bool = False) -> None:
        with self._off_the_clock():
            self._end_segment()
            self._phases.pop()
            self._synced |= synced
            inside_op = self._probe is not None and self._probe.inside_op
            if synced and self._stepped and len(self._phases) == 1 and not inside_op:
                self._next_step()

    def enter_optimizer(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if self._is_stopping:
            self.on_stop_ignored()
        with self._off_the_clock():
            self._end_segment()
            # A wrapper such as ZeRO, or a subclass, steps another optimizer within its own step.
            if not any(phase.optimizer for phase in self._phases):
                if id(optimizer) in self._stepped:
                    self._next_step()
                self._count_step(optimizer)
            site = current_site()
            site = site and site._replace(origin=None)
            self._phases.append(_Phase("optimizer", site, type(optimizer), frame))
            if self.open_step.number == 1 and self._probe is None and xla_metrics():
                self._probe = Probe(self, 1, whole_step=False)

    def leave_optimizer(self, frame: FrameType) -> None:
        with self._off_the_clock():
            self._end_segment()
            if self._phases[-1].frame is frame:
                self._phases.pop()

    @contextmanager
    def host_read(self, spelling: str) -> Iterator[None]:
        """Credit whatever the block reads from the device to the calling line."""
        with self._off_the_clock():
            self._settle(self.ledger.add_counted, "", self._phases[-1].site)
            self._forget_failed_step()
        self.reading, start = True, time.perf_counter()
        try:
            yield
        finally:
            self.reading = False
            with self._off_the_clock():
                self.open_step.read_ms += (self._paused_at - start) * 1e3
                self._settle(self.ledger.add_located, spelling, current_site(), start)

    def on_probed_copy(self, name: str, site: Site | None, start: float) -> bool:
        with self._off_the_clock():
            return self._settle(self.ledger.add_probed, f"inside {name}", site, start)

    def on_probed_op(self, name: str, start: float, seconds: float) -> None:
        self.op_spans.append(Span(name, self.open_step.number, start * 1e3, seconds * 1e3))

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        self._paused_at = time.perf_counter()
        try:
            yield
        finally:
            if self._probe is not None:
                self._probe.set_active(self._probe.whole_step or self.stepping is not None)
            self._zero += time.perf_counter() - self._paused_at

    def _end_segment(self) -> None:
        phase, step = self._phases[-1], self.open_step
        now = (self._paused_at - self._zero) * 1e3
        elapsed, field = now - self._phase_start, f"{phase.name}_ms"
        setattr(step, field, getattr(step, field) + elapsed)
        start, end = self._span_start * 1e3, self._paused_at * 1e3
        self.phase_spans.append(Span(phase.name, step.number, start, end - start))
        self._phase_start, self._span_start = now, self._paused_at
        if phase.name == "backward":
            # The backward pass is one call, so no probe could name a better line.
            self._settle(self.ledger.add_located, "inside backward", phase.site)
        else:
            self._settle(self.ledger.add_counted, "", phase.site)
        self._forget_failed_step()

    def _settle(
        self,
        add: Callable[[Transfer, int], None],
        read: str,
        site: Site | None,
        start: float | None = None,
    ) -> bool:
        """Book the events since the last call. Returns whether data came back from the device.

        `start` is given where they come from the running call, and is when that began.
        """
        events, step = self._meter.read(), self.open_step
        step.compiles += events.compiles
        self._own_compiles += events.own_compiles
        step.compile_ms += events.compile_ms
        step.executions += events.executions
        step.host_reads += events.host_reads
        step.fallbacks += sum(events.fallbacks.values())
        self.used_xla |= events.executions > 0
        self.used_dynamo |= events.dynamo_executions + events.captured_nodes > 0
        step.captured_nodes += events.captured_nodes
        counts = {
            Transfer("fallback", op, self.stepping, site): n for op, n in events.fallbacks.items()
        }
        if events.host_reads:
            purpose = "" if start is None or self.stepping else current_purpose()
            counts = {
                Transfer("sync", read, self.stepping, site, purpose): events.host_reads,
                **counts,
            }
        for transfer, count in counts.items():
            add(transfer, count)
            if start is not None:
                waited = max((self._paused_at - start) * 1e3 - events.compile_ms, 0)
                self.ledger.add_wait(transfer, waited / sum(counts.values()))
        return bool(counts)

    def _count_step(self, optimizer: torch.optim.Optimizer) -> None:
        count = self._step_counts[optimizer] = self._step_counts.get(optimizer, 0) + 1
        # Optimizers that take turns each bring a graph of their own, so each has a warm-up.
        within_reach = self.open_step.number <= self._warmup * min(len(self._step_counts), 4)
        self.open_step.warmup |= count <= self._warmup and within_reach
        self._stepped[id(optimizer)] = optimizer
        self._settings = hyperparameters(optimizer)
        if count == 1:
            self.optimizer_names[qualified_name(type(optimizer))] = None
            self.used_xla |= trains_on_xla(optimizer)
            if not isinstance(optimizer, Optimizer):
                self.other_optimizers[type(optimizer)] = None
            else:
                self.optimizer_clips |= any(
                    x.get("max_grad_norm") is not None for x in groups_of(optimizer)
                )

    def _forget_failed_step(self) -> None:
        while (step_frame := self._phases[-1].frame) is not None:
            frame: FrameType | None = sys._getframe()
            while frame is not None and frame is not step_frame:
                frame = frame.f_back
            if frame is not None:
                return
            self._phases.pop()

    def _next_step(self) -> None:
        self._close_step()
        if self._should_stop is not None and self._should_stop(self.open_step.number - 1):
            self._is_stopping = True
            raise StopRequested
        self._plan_probe()

    def _close_step(self) -> None:
        step, probe = self.open_step, self._drop_probe()
        step.probed = probe is not None
        before, self._traced_ops = self._traced_ops, traced_ops()
        # A total that fell was cleared by the program.
        step.traced_ops = self._traced_ops - (before if before <= self._traced_ops else 0)
        (self.warmup_totals if step.warmup else self.steady_totals).add(step)
        is_early = step.warmup and step.number == len(self.first_steps) + 1 <= KEPT_STEPS
        (self.first_steps if is_early else self.last_steps).append(step)
        if probe is not None:
            self.tracing.add(probe)
            self.live_gradient_bytes = self._synced * sum(
                map(gradient_bytes, self._stepped.values())
            )

        wants_probe = self.recompiles.close_step(
            step.number,
            0 if step.warmup else max(step.compiles - self._own_compiles, 0),
            synced=self._synced or runs_eagerly(),
            transfers=self.ledger.in_this_step(),
            settings=self._settings,
            optimizer=type(list(self._stepped.values())[-1]),
            probe=probe,
        )
        if wants_probe and (
            self.used_dynamo or not self._schedule.request(step.number + 1, step.probed)
        ):
            self.recompiles.stop_waiting()
        if due := self.ledger.close_step(step.number, step.warmup):
            self._schedule.request(due, step.probed and due == step.number + 1)
        self._last_synced, self._own_compiles = self._synced, 0
        self.open_step, self._stepped, self._synced = Step(step.number + 1), {}, False

    def _plan_probe(self) -> None:
        if self._schedule.probes(self.open_step.number) and xla_metrics():
            # torch.compile would trace the model again on seeing the probe.
            self._probe = Probe(self, self.open_step.number, whole_step=not self.used_dynamo)

    def _drop_probe(self) -> Probe | None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.set_active(False)
        return probe

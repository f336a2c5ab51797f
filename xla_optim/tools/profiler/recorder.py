"""Divides one thread's time and events into steps and phases."""

import sys
import time
import traceback
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

import torch

from xla_optim.capturing import obstacles
from xla_optim.compat import xla_counters, xla_runtime
from xla_optim.compat.tensors import is_xla
from xla_optim.optimizer import Optimizer, groups_of
from xla_optim.tools.profiler.counters import Meter
from xla_optim.tools.profiler.ledger import Ledger, Transfer
from xla_optim.tools.profiler.loss_graphs import LossGraphs
from xla_optim.tools.profiler.module_calls import ModuleCalls
from xla_optim.tools.profiler.op_ranking import OpRanking
from xla_optim.tools.profiler.probe import Probe
from xla_optim.tools.profiler.recompiles import Hyperparameters, Recompiles, hyperparameters
from xla_optim.tools.profiler.report import Span, Step, Totals
from xla_optim.tools.profiler.sites import Site, current_purpose, current_site

KEPT_STEPS = 1_000
_KEPT_SPANS = 20_000
_EXTRA_PROBES = 8


class StopRequested(BaseException):
    """Unwinds the profiled script. Not an Exception, so that its handlers let it pass."""


class _Phase(NamedTuple):
    name: str
    site: Site | None = None
    optimizer: type | None = None
    # torch runs no hook if `step()` raises, so we look for its frame on the stack.
    frame: FrameType | None = None


def xla_params(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"] if is_xla(param)]


class Recorder:
    """Follows one thread, and keeps its steps and what happened in them.

    A step ends with the first sync after `optimizer.step()` or, without one, when the same
    optimizer steps again. Time outside backward, the optimizer and syncs counts as forward.
    """

    def __init__(self, warmup: int, should_stop: Callable[[int], bool] | None = None) -> None:
        """`should_stop` is asked after each step, with the number of steps done."""
        self.first_steps: list[Step] = []
        self.last_steps: deque[Step] = deque(maxlen=KEPT_STEPS)
        self.phase_spans: deque[Span] = deque(maxlen=_KEPT_SPANS)
        self.op_spans: deque[Span] = deque(maxlen=_KEPT_SPANS)
        self.warmup_totals, self.steady_totals = Totals(), Totals()
        self.ledger, self.recompiles, self.ops = Ledger(), Recompiles(), OpRanking()
        self.optimizer_classes: dict[type, None] = {}  # In the order of their first steps.
        self.used_xla = self.used_dynamo = self.shares_process = self.reading = False
        self.open_step = Step(1)
        self.live_gradient_bytes = 0  # At the sync of the last probed step.
        self.optimizer_clips = False
        self.loss_graphs, self.backward_passes = LossGraphs(), 0
        self.uncaptured_models: Counter[str] = Counter()  # The ops that each traced in a step.
        self.earlier_obstacles = set(obstacles.reported)
        # Called in place of the next update, if the script has caught `StopRequested`.
        self.on_stop_ignored: Callable[[], None] = lambda: None

        self._warmup, self._should_stop = warmup, should_stop
        # The warm-up is not timed anyway. A second look, once things settle, steadies the ranking.
        self._steps_to_probe, self._spare_probes = {max(warmup, 1), warmup + 4}, _EXTRA_PROBES
        self._meter = Meter()
        self._phases = [_Phase("forward")]
        self._probe: Probe | None = None
        self._module_calls: ModuleCalls | None = None
        self._step_counts = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()
        self._stepped: dict[int, torch.optim.Optimizer] = {}
        self._own_compiles, self._is_stopping = 0, False
        self._settings: Hyperparameters = {}
        self._synced = self._last_synced = False
        self._segment_start = self._paused_at = time.perf_counter()
        self._overhead = 0.0  # The seconds that bookkeeping has taken in the open segment.

    @property
    def stepping(self) -> type | None:
        """The class of the optimizer whose own code is running."""
        return self._phases[-1].optimizer

    def start(self) -> None:
        with self._off_the_clock():
            self._plan_probe()

    def finish(self) -> None:
        with self._off_the_clock():
            # If the loop syncs, a last step without its sync is incomplete and is not counted.
            cut_short = self._last_synced or any(phase.optimizer for phase in self._phases)
            self._end_segment()
            if self._stepped and not cut_short:
                self._close_step()
            self._drop_probe()
            del self._phases[1:]

    @contextmanager
    def phase(self, name: str, *, syncs: bool) -> Iterator[None]:
        """Counts the block's time under `name`. A sync that succeeds may end the step."""
        with self._off_the_clock():
            self._end_segment()
            self._phases.append(_Phase(name, current_site() if name == "backward" else None))
        try:
            yield
        finally:
            with self._off_the_clock():
                self._end_segment()
                self._phases.pop()
        self._synced |= syncs
        inside_op = self._probe is not None and self._probe.inside_op
        if syncs and self._stepped and len(self._phases) == 1 and not inside_op:
            with self._off_the_clock():
                self._next_step()

    def before_backward(self, losses: object) -> None:
        if xla_counters.are_available():
            with self._off_the_clock():
                if self._probe:
                    self._probe.set_active(False)
                self.backward_passes += 1
                self.loss_graphs.look_at(losses)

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
            if self.open_step.number == 1 and self._probe is None:
                self._start_probe(whole_step=False)

    def leave_optimizer(self, frame: FrameType) -> None:
        with self._off_the_clock():
            self._end_segment()
            if self._phases[-1].frame is frame:
                self._phases.pop()

    @contextmanager
    def host_read(self, spelling: str, tensors: object) -> Iterator[None]:
        """Credit whatever the block reads from the device to the calling line."""
        with self._off_the_clock():
            self._book_events(self.ledger.counted, "", self._phases[-1].site)
            self._forget_failed_step()
            self.reading = True
            if self._probe:
                self._probe.set_active(False)
            if not self.stepping:
                self.loss_graphs.look_at(tensors, is_read=True)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.reading = False
            with self._off_the_clock():
                self.open_step.read_ms += (self._paused_at - start) * 1e3
                self._book_events(self.ledger.located, spelling, current_site(), start)

    def _on_probed_copy(self, name: str, start: float) -> bool:
        with self._off_the_clock():
            return self._book_events(self.ledger.probed, f"inside {name}", current_site(), start)

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Leaves the block out of the step's times, and then puts the probe on or off."""
        self._paused_at = time.perf_counter()
        try:
            yield
        finally:
            if probe := self._probe:
                probe.optimizer = self.stepping
                probe.set_active(not self.reading and (probe.whole_step or bool(self.stepping)))
            if self._module_calls:
                self._module_calls.set_active(self._phases[-1].name == "forward")
            self._overhead += time.perf_counter() - self._paused_at

    def _end_segment(self) -> None:
        """Gives the time and the events since the last change of phase to the current phase."""
        phase, step = self._phases[-1], self.open_step
        elapsed, field = self._paused_at - self._segment_start, f"{phase.name}_ms"
        setattr(step, field, getattr(step, field) + (elapsed - self._overhead) * 1e3)
        # Spans keep the machine's clock, which replicas share.
        span = Span(phase.name, step.number, self._segment_start * 1e3, elapsed * 1e3)
        self.phase_spans.append(span)
        self._segment_start, self._overhead = self._paused_at, 0.0
        if phase.name == "backward":
            # The backward pass is one call, so no probe could name a better line.
            self._book_events(self.ledger.located, "inside backward", phase.site)
        else:
            self._book_events(self.ledger.counted, "", phase.site)
        self._forget_failed_step()

    def _book_events(
        self, book: Counter[Transfer], read: str, site: Site | None, start: float | None = None
    ) -> bool:
        """Files the events since the last call. Returns whether data came back from the device.

        If they all come from one call, `start` is when that call began.
        """
        events = self._meter.read()
        self.open_step.add(events)
        self._own_compiles += events.own_compiles
        self.used_xla |= events.executions > 0
        self.used_dynamo |= events.dynamo_executions + events.captured_nodes > 0
        counts: Counter[Transfer] = Counter()
        if events.host_reads:
            purpose = "" if start is None or self.stepping else current_purpose()
            counts[Transfer("sync", read, self.stepping, site, purpose)] = events.host_reads
        for op, count in events.fallbacks_by_op.items():
            counts[Transfer("fallback", op, self.stepping, site)] = count
        book.update(counts)
        if start is not None:
            waited = max((self._paused_at - start) * 1e3 - events.compile_ms, 0)
            for transfer in counts:
                self.ledger.add_wait(transfer, waited / counts.total())
        return bool(counts)

    def _count_step(self, optimizer: torch.optim.Optimizer) -> None:
        count = self._step_counts[optimizer] = self._step_counts.get(optimizer, 0) + 1
        # Optimizers that take turns each bring a graph of their own, so each has a warm-up.
        is_near_start = self.open_step.number <= self._warmup * min(len(self._step_counts), 4)
        self.open_step.warmup |= count <= self._warmup and is_near_start
        self._stepped[id(optimizer)] = optimizer
        self._settings = hyperparameters(optimizer)
        if count == 1:
            self.optimizer_classes[type(optimizer)] = None
            self.used_xla |= bool(xla_params(optimizer))
            groups = groups_of(optimizer) if isinstance(optimizer, Optimizer) else []
            self.optimizer_clips |= any(x.get("max_grad_norm") is not None for x in groups)

    def _forget_failed_step(self) -> None:
        while (step_frame := self._phases[-1].frame) is not None:
            if any(frame is step_frame for frame, _ in traceback.walk_stack(sys._getframe())):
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
        step.traced_ops = self._meter.traced_ops()
        totals = self.warmup_totals if step.warmup else self.steady_totals
        totals.add(step)
        totals.steps += 1
        is_early = step.warmup and step.number == len(self.first_steps) + 1 <= KEPT_STEPS
        (self.first_steps if is_early else self.last_steps).append(step)
        if probe is not None:
            self.ops.add(probe)
            self.op_spans += probe.spans
            params = [p for x in self._stepped.values() for p in xla_params(x) if self._synced]
            self.live_gradient_bytes = sum(
                p.numel() * p.itemsize for p in params if p.grad is not None
            )

        wants_probe = self.recompiles.close_step(
            step.number,
            0 if step.warmup else max(step.compiles - self._own_compiles, 0),
            synced=self._synced or (xla_counters.are_available() and xla_runtime.is_eager()),
            transfers=self.ledger.in_this_step(),
            settings=self._settings,
            optimizer=type(list(self._stepped.values())[-1]),
            probe=probe,
            novelty=self.loss_graphs.close_step(),
        )
        if wants_probe and (self.used_dynamo or not self._request_probe(step.number + 1)):
            self.recompiles.file_unexplained()
        if due := self.ledger.close_step(step.number, step.warmup):
            self._request_probe(due)
        self._last_synced, self._own_compiles = self._synced, 0
        self.open_step, self._stepped, self._synced = Step(step.number + 1), {}, False

    def _request_probe(self, number: int) -> bool:
        """Returns whether that step, or the one after it, will be probed."""
        if number not in self._steps_to_probe:
            if not self._spare_probes:
                return False
            self._spare_probes -= 1
            # A timed step is left between two probed ones.
            follows_probe = self.open_step.probed and number == self.open_step.number + 1
            self._steps_to_probe.add(number + 1 if follows_probe else number)
        return True

    def _plan_probe(self) -> None:
        if self.open_step.number in self._steps_to_probe:
            # torch.compile would trace the model again on seeing the probe.
            self._start_probe(whole_step=not self.used_dynamo)
            if self.warmup_totals.captured_nodes + self.steady_totals.captured_nodes:
                self._module_calls = ModuleCalls()

    def _start_probe(self, *, whole_step: bool) -> None:
        if xla_counters.are_available():
            self._probe = Probe(self.open_step.number, whole_step, self._on_probed_copy)

    def _drop_probe(self) -> Probe | None:
        probe, self._probe = self._probe, None
        if probe is not None:
            probe.set_active(False)
        calls, self._module_calls = self._module_calls, None
        if calls is not None:
            calls.set_active(False)
            self.uncaptured_models = calls.traced_ops
        return probe

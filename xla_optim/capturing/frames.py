"""Decides which Python frames Dynamo compiles, and when to stop trying."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import fx, nn

from xla_optim.capturing import allowed, boundaries, obstacles, payoff, screening
from xla_optim.capturing.guards import ExtraGuards
from xla_optim.capturing.modes import restored_on_error
from xla_optim.capturing.obstacles import Line, Obstacle, Reason, lines_of
from xla_optim.capturing.pieces import CapturedGraph, Usage
from xla_optim.compat import function_modes
from xla_optim.compat.dynamo import frames as dynamo
from xla_optim.compat.dynamo.breaks import Cause

# Room for 64 length buckets, each in training and in evaluation, twice over.
MAX_VARIANTS = 256
# A frame reads a Python value that keeps changing if this many variants in a row, all for the same
# shapes, each served fewer calls than `_SHORT_LIFE`.
_SHORT_LIVED_VARIANTS, _SHORT_LIFE = 5, 32
_WASTED_VARIANTS = 32
# After a failure, Dynamo tries again at these calls, because the cause may be gone.
_RETRIES = (0, 1, 16, 256, 4096)

_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_ALLOWED = allowed.allow_list(lambda code, owner: not boundaries.is_kept_out(code, owner))
_REASONS = {
    Cause.READ: Reason.READ,
    Cause.NOT_ALLOWED: Reason.NOT_ALLOWED,
    Cause.IMPURE_FUNCTION: Reason.IMPURE_FUNCTION,
    Cause.IMPURE_BLOCK: Reason.IMPURE_BLOCK,
}


@dataclass
class _History:
    """How compiling has gone for one function, or for one module's method."""

    # None stands for compiled code that has no operation on tensors.
    variants: list[Usage | None] = field(default_factory=list)
    calls_since_failure: int = 0
    is_abandoned: bool = False

    def kept(self) -> list[Usage | None]:
        """The variants that Dynamo still has. It drops one when an object that it guards dies."""
        return [usage for usage in self.variants if usage is None or usage.graph()]

    def is_wasteful(self) -> bool:
        """Whether variants keep being dropped after their first call."""
        latest = self.variants[-_WASTED_VARIANTS:]
        return (
            sum(bool(x and x.calls <= 1 and not x.graph()) for x in latest) > _WASTED_VARIANTS // 2
        )


class _Running(threading.local):
    """The captured call that this thread is in."""

    compiler: "Compiler | None" = None
    # Dynamo has seen these frames raise. That is an obstacle only if they then succeed in Python.
    unconfirmed: Sequence[tuple[_History, Obstacle]] = ()


running = _Running()


class Compiler:
    """Dynamo with our back end. Compiled code is shared by all that is captured with it."""

    def __init__(self, *, strict: bool) -> None:
        self._report = functools.partial(obstacles.report, strict=strict)
        self._decorate = dynamo.compile_decorator(self._backend, self._on_frame)
        self._histories: dict[tuple[CodeType, int], _History] = {}
        self._latest: CapturedGraph | None = None
        self._objection: Obstacle | None = None  # Why the latest graph must not be used.

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._call, self._decorate(function))

    def compile_while_it_pays(self, function: Callable[..., Any]) -> Callable[..., Any]:
        compiled, judge = self.compile(function), payoff.Judge()

        def call(*args: Any, **kwargs: Any) -> Any:
            if judge.has_given_up:
                return function(*args, **kwargs)
            outer, payoff.running.counts = payoff.running.counts, (counts := payoff.Counts())
            try:
                result = compiled(*args, **kwargs)
            finally:
                payoff.running.counts = outer
            judge.note(counts)
            return result

        return call

    def _call(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = running.compiler, running.unconfirmed
        try:
            running.compiler, running.unconfirmed = self, []
            with restored_on_error():
                result = compiled(*args, **kwargs)
            for history, obstacle in running.unconfirmed:
                self._report(obstacle)
                history.calls_since_failure += 1
            return result
        finally:
            running.compiler, running.unconfirmed = outer

    def _backend(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        self._latest = CapturedGraph(graph, self._report)
        self._objection = screening.find_handled(graph, examples)
        return self._latest.run

    def _on_frame(self, frame: dynamo.Frame) -> Any:
        code, first = frame.code, frame.first_argument()
        payoff.running.counts.frames += 1
        if boundaries.is_kept_out(code, type(first)) or boundaries.is_ours(code):
            return frame.run_as_python(and_callees=True)
        # A comprehension is a frame of its own only in code that already runs as Python.
        if boundaries.only_passes_calls_on(code) or code.co_name in _COMPREHENSIONS:
            return frame.run_as_python()
        if boundaries.starts_no_graph(code):
            return frame.leave_to_dynamo()
        if not all(map(boundaries.is_known_mode, function_modes.active_modes())):
            self._report(Obstacle(Reason.INTERCEPTED))
            return frame.run_as_python(and_callees=True)
        history = self._history(code, first)
        if frame.is_new() and not history.is_wasteful():
            history.variants = [x for x in history.variants if x and x.calls <= 1 and not x.graph()]
            history.is_abandoned = False
        if history.is_abandoned:
            return frame.run_as_python()
        if history.calls_since_failure not in _RETRIES:
            history.calls_since_failure += 1
            return frame.run_as_python()
        with dynamo.compile_lock():
            kept = history.kept()
            if not (_keeps_recompiling(kept) or history.is_wasteful()):
                return self._compile(frame, history) or frame.run_as_python()
            if any(history.variants):
                self._report(_recompile_obstacle(frame, kept))
            history.is_abandoned = True
            return frame.run_as_python()

    def _history(self, code: CodeType, first: object) -> _History:
        key = (code, id(first) if isinstance(first, nn.Module) else 0)
        if key[1] and key not in self._histories:
            weakref.finalize(first, self._histories.pop, key, None)
        return self._histories.setdefault(key, _History())

    def _compile(self, frame: dynamo.Frame, history: _History) -> Any:
        self._latest = self._objection = None
        compiled, stop = frame.compile(_ALLOWED, ExtraGuards())
        obstacle = self._objection
        if obstacle:
            compiled = stop = None
        if stop and not boundaries.is_expected(stop, is_resumed=bool(compiled)):
            stack = lines_of(stop.stack) or [_first_line(frame.code)]
            obstacle = Obstacle(_REASONS.get(stop.cause, Reason.BEYOND_DYNAMO), stop.detail, stack)
        if obstacle and stop and stop.cause is Cause.RAISE and running.compiler is self:
            running.unconfirmed = [*running.unconfirmed, (history, obstacle)]
            return None
        if obstacle:
            self._report(obstacle)
        if compiled:
            history.variants.append(self._latest and self._latest.usage)
        history.calls_since_failure = 0 if compiled else history.calls_since_failure + 1
        self._latest = None
        return compiled


@functools.cache
def compiler(*, strict: bool) -> Compiler:
    return Compiler(strict=strict)


def _keeps_recompiling(variants: list[Usage | None]) -> bool:
    latest = variants[-_SHORT_LIVED_VARIANTS:]
    return len(variants) >= MAX_VARIANTS or (
        len(latest) == _SHORT_LIVED_VARIANTS
        and len({graph and graph.input_forms for graph in latest}) == 1
        and all(graph is None or graph.calls < _SHORT_LIFE for graph in latest)
    )


def _recompile_obstacle(frame: dynamo.Frame, variants: list[Usage | None]) -> Obstacle:
    stack = [_first_line(frame.code)]
    if len(variants) >= MAX_VARIANTS:
        return Obstacle(Reason.TOO_MANY_VARIANTS, str(MAX_VARIANTS), stack)
    return Obstacle(Reason.KEEPS_CHANGING, frame.what_changed(), stack)


def _first_line(code: CodeType) -> Line:
    return Line(code.co_filename, code.co_firstlineno)

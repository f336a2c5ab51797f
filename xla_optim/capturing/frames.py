"""Decides which Python frames Dynamo compiles, and when to stop trying."""

import functools
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch.optim.lr_scheduler import LRScheduler

from xla_optim.capturing import obstacles
from xla_optim.capturing.guards import ExtraGuards
from xla_optim.capturing.modes import restored_on_error
from xla_optim.capturing.obstacles import Line, Obstacle, lines_of
from xla_optim.capturing.pieces import CapturedGraph, Usage
from xla_optim.compat import dynamo
from xla_optim.source_files import PACKAGE, TORCH

# Room for 64 length buckets, each in training and in evaluation, twice over.
MAX_VARIANTS = 256
# A frame reads a Python value that keeps changing if this many variants in a row, all for the same
# shapes, each served fewer calls than `_SHORT_LIFE`.
_SHORT_LIVED_VARIANTS, _SHORT_LIFE = 5, 32
_WASTED_VARIANTS = 32
# After a failure, Dynamo tries again at these calls, because the cause may be gone.
_RETRIES = (0, 1, 16, 256, 4096)

# The code that Dynamo starts from, and the models that the benchmark captures.
_OURS_TO_COMPILE = (f"{PACKAGE}capturing/entry_frames.py", f"{PACKAGE}tools/bench/")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>")
_BACKWARD_FILES = (f"{TORCH}_tensor.py", f"{TORCH}autograd/__init__.py")
# These graph breaks get no warning: they come from the parts of a step outside the forward pass.
_EXPECTED_REASONS = re.compile(rf"{dynamo.KEPT_OUT}|Tensor\.backward")
_EXPECTED_CALLS = re.compile(r"\.(backward|step|zero_grad|accumulate)\(|clip_grad_")
_EXPECTED_FILES = re.compile(r"torch_xla.(utils.checkpoint|distributed|experimental.spmd)")
_READS = re.compile(
    r"Tensor\.(item|tolist|numpy)|generic_jump|[Dd]ata.dependent|[Dd]ynamic (shape|control flow)"
)
# Dynamo uses these words when the user's code raises an exception.
_RAISES = re.compile("TorchRuntimeError|Observed exception|[Rr]aise")
# Breaks in libraries that divide a graph in two, and leave no operation unrecorded.
_HARMLESS = re.compile("Logger|copy")
# Dynamo starts no graph in torch's own modules, but these are worth one.
_LARGE_MODULES = re.compile(r"torch.nn.modules.(container|transformer|linear|conv|sparse)\.py")
# Dynamo may trace these wrappers of ours, because they only pass the call on while it compiles.
_TRANSPARENT = ("__torch_function__", "captured", "__call__", "__get__")
_MOVE_IT_OUT = "Move that code out of the captured call, or capture the modules around it."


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

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._call, self._decorate(function))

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
        return self._latest.run

    def _on_frame(self, frame: dynamo.Frame) -> Any:
        code, first = frame.code, frame.first_argument()
        if _is_kept_out(code, type(first)) or _is_ours(code):
            return frame.run_as_python(and_callees=True)
        # A comprehension is a frame of its own only in code that already runs as Python.
        if "/torch_xla/" in code.co_filename or code.co_name in _COMPREHENSIONS:
            return frame.run_as_python()
        if _is_left_to_dynamo(code):
            return frame.leave_to_dynamo()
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
        self._latest, guards = None, ExtraGuards(_is_kept_out)
        try:
            compiled, stop = frame.compile(guards.may_inline, guards.checks)
            is_harmless = compiled and stop and _HARMLESS.search(stop.reason)
            obstacle = None if is_harmless else stop and _obstacle(stop)
        except Exception as error:  # Nothing of the frame has run yet.
            cause = f"Dynamo failed with {type(error).__name__}: {_headline(str(error))}"
            stack = lines_of(dynamo.stack_of_error(error)) or [_first_line(frame.code)]
            compiled, obstacle = None, Obstacle(cause, _MOVE_IT_OUT, stack)
        if obstacle and _RAISES.search(obstacle.cause) and running.compiler is self:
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


@functools.lru_cache(maxsize=1024)
def _is_left_to_dynamo(code: CodeType) -> bool:
    is_large = code.co_name == "forward" and _LARGE_MODULES.search(code.co_filename)
    return dynamo.is_library_code(code) and not is_large


def _is_ours(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith(PACKAGE) and not file.startswith(_OURS_TO_COMPILE)


def _is_kept_out(code: CodeType, owner: type | None) -> bool:
    """Whether Dynamo must not trace this code: ours, an optimizer's, a scheduler's or backward."""
    file = code.co_filename
    if _is_ours(code):
        return code.co_name not in _TRANSPARENT
    if file in _BACKWARD_FILES:
        return code.co_name in ("backward", "grad")
    is_method = owner is not None and issubclass(owner, torch.optim.Optimizer | LRScheduler)
    return is_method or file.startswith(f"{TORCH}optim/")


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
        cause = f"it has been recorded in {MAX_VARIANTS} variants"
        return Obstacle(cause, "Pad the inputs to fewer shapes.", stack)
    cause = f"a Python value that it reads keeps changing (last seen: {frame.what_changed()})"
    remedy = "Count and append outside the captured call, and keep changing numbers in tensors."
    return Obstacle(cause, remedy, stack)


def _obstacle(stop: dynamo.Break) -> Obstacle | None:
    if _EXPECTED_REASONS.search(stop.reason) or any(
        _EXPECTED_FILES.search(frame.filename) or _EXPECTED_CALLS.search(frame.line or "")
        for frame in stop.stack
    ):
        return None
    if _READS.search(stop.reason):
        remedy = "Decide with torch.where, or return the tensor and read it after the call."
        return Obstacle("it needs the value of a tensor", remedy, lines_of(stop.stack))
    cause = f"Dynamo cannot follow it ({_headline(stop.reason)})"
    return Obstacle(cause, _MOVE_IT_OUT, lines_of(stop.stack))


def _headline(message: str) -> str:
    return message.strip().partition("\n")[0][:200].rstrip(".")


def _first_line(code: CodeType) -> Line:
    return Line(code.co_filename, code.co_firstlineno)

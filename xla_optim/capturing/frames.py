"""Decides which Python frames Dynamo compiles, and when to stop trying."""

import functools
import inspect
import os
import re
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules import module as torch_module
from torch.optim.lr_scheduler import LRScheduler

from xla_optim.capturing.modes import Modes
from xla_optim.capturing.obstacles import Line, Obstacle, Reporter, lines_of
from xla_optim.capturing.pieces import CapturedGraph
from xla_optim.compat import dynamo

# Room for 64 length buckets, each in training and in evaluation, twice over.
MAX_VARIANTS = 256
# So many variants in a row for the same shapes, each soon dropped, show a changing Python value.
_SHORT_LIVED_VARIANTS, _SHORT_LIFE = 5, 32
_MAX_FAILURES = 2

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_TORCH_XLA = f"{os.sep}torch_xla{os.sep}"
# The code that Dynamo starts from, and the models that the benchmark captures.
_OURS_TO_COMPILE = (f"{_PACKAGE}capturing{os.sep}calls.py", f"{_PACKAGE}bench")
_BACKWARD_FILES = (f"{_TORCH}_tensor.py", f"{_TORCH}autograd{os.sep}__init__.py")
# Parts of a training step that are no forward pass, so that nobody expects them to be recorded.
_EXPECTED_REASONS = re.compile(rf"{dynamo.KEPT_OUT}|Tensor\.backward")
_EXPECTED_CALLS = re.compile(r"\.(backward|zero_grad|accumulate)\(|clip_grad_")
_EXPECTED_FILES = re.compile(r"torch_xla.(utils.checkpoint|distributed|experimental.spmd)")
_READS = re.compile(r"Tensor\.(item|tolist|numpy)|generic_jump|[Dd]ata.dependent|[Dd]ynamic shape")
_GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(torch_module).items()
    if name.startswith("_global_") and re.search("(for|back)ward", name) and isinstance(hooks, dict)
]


class Compiler:
    """Dynamo with our back end. Compiled code is shared by all that is captured with it."""

    def __init__(self, *, strict: bool) -> None:
        self.reporter = Reporter(strict=strict)
        self.compile = dynamo.optimizer(self._backend, self._on_frame)
        # By code, and by the id of the module whose method it is.
        self._variants: dict[tuple[CodeType, int], list[CapturedGraph | None]] = defaultdict(list)
        self._failures: Counter[CodeType] = Counter()
        self._abandoned: set[tuple[CodeType, int]] = set()
        self._latest: CapturedGraph | None = None

    def _backend(self, graph: fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        self._latest = CapturedGraph(graph, self.reporter)
        return self._latest.run

    def _on_frame(self, frame: dynamo.Frame) -> Any:
        code, first = frame.code, frame.first_argument()
        if _is_kept_out(code, type(first)) or _is_ours(code):
            return frame.run_as_python(and_callees=True)
        key = (code, id(first) if isinstance(first, nn.Module) else 0)
        is_hopeless = key in self._abandoned or self._failures[code] >= _MAX_FAILURES
        if is_hopeless or _TORCH_XLA in code.co_filename:
            return frame.run_as_python()
        if frame.is_library_code():
            return frame.leave_to_dynamo()
        with dynamo.compile_lock():
            if key[1] and key not in self._variants:
                weakref.finalize(first, self._forget, key)
            if not _is_unsteady(self._variants[key]):
                return self._compile(frame, key) or frame.run_as_python()
            if any(self._variants[key]):
                self.reporter.report(_unsteadiness(frame, self._variants[key]))
            self._abandoned.add(key)
            return frame.run_as_python()

    def _compile(self, frame: dynamo.Frame, key: tuple[CodeType, int]) -> Any:
        self._latest, code = None, frame.code
        try:
            compiled, stop = frame.compile(_Assumptions())
            # A library's log message divides the graph, but all of it is recorded.
            is_harmless = compiled and stop and "Logger" in stop.reason
            obstacle = None if is_harmless else stop and _obstacle(stop)
        except Exception as error:
            # Nothing of the frame has run. If the error is the user's, Python now raises it.
            cause = f"Dynamo failed with {type(error).__name__}: {_headline(str(error))}"
            stack = lines_of(dynamo.stack_of_error(error)) or [_first_line(code)]
            compiled, obstacle = None, Obstacle(cause, _MOVE_IT_OUT, stack)
        if obstacle:
            self.reporter.report(obstacle)
        if compiled:
            self._variants[key].append(self._latest)
        self._failures[code] += not compiled
        return compiled

    def _forget(self, key: tuple[CodeType, int]) -> None:
        self._variants.pop(key, None)
        self._abandoned.discard(key)


@functools.cache
def compiler(*, strict: bool) -> Compiler:
    return Compiler(strict=strict)


class _Assumptions:
    """What a compiled frame rests on, and Dynamo does not check."""

    def __init__(self) -> None:
        self._ambient = self._read_ambient()
        self._methods: dict[tuple[weakref.ref[type], str], object] = {}

    def may_inline(self, code: CodeType, owner: type | None) -> bool:
        for name in (code.co_name, "forward") if owner else ():
            method = getattr(owner, name, None)
            if owner and inspect.isfunction(method):
                self._methods[weakref.ref(owner), name] = weakref.ref(method)
        return not _is_kept_out(code, owner)

    def still_holds(self) -> bool:
        methods: Any = self._methods.items()
        return self._read_ambient() == self._ambient and all(
            getattr(owner(), name, None) is method() for (owner, name), method in methods
        )

    @staticmethod
    def _read_ambient() -> object:
        return Modes.current(), list(map(list, _GLOBAL_HOOKS))


def _is_ours(code: CodeType) -> bool:
    file = code.co_filename
    return file.startswith(_PACKAGE) and not file.startswith(_OURS_TO_COMPILE)


def _is_kept_out(code: CodeType, owner: type | None) -> bool:
    """Optimizers and schedulers count their calls, and a backward pass is recorded by itself."""
    file = code.co_filename
    if _is_ours(code):
        return code.co_name not in _TRANSPARENT
    if file in _BACKWARD_FILES:
        return code.co_name in ("backward", "grad")
    is_method = owner is not None and issubclass(owner, torch.optim.Optimizer | LRScheduler)
    return is_method or file.startswith(f"{_TORCH}optim{os.sep}")


# Our wrappers that Dynamo sees through, because they stand aside while it compiles.
_TRANSPARENT = ("__torch_function__", "captured", "__call__")
_MOVE_IT_OUT = "Move that code out of the captured call, or capture the modules around it."


def _is_unsteady(variants: list[CapturedGraph | None]) -> bool:
    """None stands for compiled code with no operation on tensors."""
    latest = variants[-_SHORT_LIVED_VARIANTS:]
    return len(variants) >= MAX_VARIANTS or (
        len(latest) == _SHORT_LIVED_VARIANTS
        and len({graph and graph.input_forms for graph in latest}) == 1
        and all(graph is None or graph.calls < _SHORT_LIFE for graph in latest)
    )


def _unsteadiness(frame: dynamo.Frame, variants: list[CapturedGraph | None]) -> Obstacle:
    stack = [_first_line(frame.code)]
    if len(variants) >= MAX_VARIANTS:
        cause = f"it has been recorded in {MAX_VARIANTS} variants"
        return Obstacle(cause, "Pad the inputs to fewer shapes.", stack)
    cause = f"a Python value that it reads keeps changing (last seen: {frame.what_changed()})"
    remedy = "Keep that value in a tensor on the device, or use it outside the captured call."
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

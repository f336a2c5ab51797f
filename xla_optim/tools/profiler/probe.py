"""Looks at every torch call of one step: its time, its line and the graph it builds."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import overrides

from xla_optim import shim
from xla_optim.compat import function_modes, xla_runtime
from xla_optim.tools.profiler.counters import copy_counts
from xla_optim.tools.profiler.meta_timer import MetaTimer
from xla_optim.tools.profiler.report import Span
from xla_optim.tools.profiler.sites import Site, current_site, is_called_from, is_inside

_MAX_CALLS = 100_000
_MAX_HASHES = 1_000
# Subclasses may wrap other tensors, which torch_xla cannot hash.
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_NOT_OPS = ("__get__", "__set__", "_set_grad_enabled")
# torch_xla replaces `clip_grad_norm_` with a version of its own.
_CLIPPING_FILES = ("torch/nn/utils/clip_grad.py", "torch_xla/_patched_functions.py")
_AUGMENTED = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__")
_OPERATORS = {"__setitem__": "tensor[...] = ...", "__getitem__": "tensor[...]"}


class Call(NamedTuple):
    """An op that added to the XLA graph. Only the first call on each line has a `graph` hash."""

    name: str
    site: Site | None
    shapes: tuple[tuple[int, ...], ...]
    numbers: tuple[object, ...]
    graph: bytes | None
    optimizer: type | None


@dataclass
class OpTime:
    calls: int = 0
    seconds: float = 0.0
    meta_seconds: float = 0.0
    has_shim: bool = False

    def add(self, other: "OpTime") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.meta_seconds += other.meta_seconds
        self.has_shim |= other.has_shim


class Probe(overrides.TorchFunctionMode):
    """Sees every torch call. It is no dispatch mode, which would change some ops' graphs."""

    def __init__(self, step: int, whole_step: bool, on_copy: Callable[[str, float], bool]) -> None:
        """`on_copy` gets an op's name and start, and tells whether the op read from the device."""
        super().__init__()
        self.step = step
        self.whole_step = whole_step
        self.calls: list[Call] = []
        self.optimizer_ops: dict[tuple[type, str, Site | None], OpTime] = {}
        self.clipping: dict[Site, OpTime] = {}
        self.in_place: dict[Site, OpTime] = {}  # Outside the optimizer.
        self.clips_for_trainer = False
        self.inside_op = False
        self.optimizer: type | None = None  # The class whose `step()` is running.
        self.spans: list[Span] = []
        self._on_copy = on_copy
        self._hashed: set[tuple[str, Site | None]] = set()

    def set_active(self, active: bool) -> None:
        if not self.inside_op:  # torch takes a mode off the stack while that handles an op.
            function_modes.set_active(self, active)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", type(func).__name__)
        if name in _NOT_OPS or self.inside_op:
            return func(*args, **kwargs)
        self.inside_op = True
        try:
            return self._examine(_OPERATORS.get(name, name), func, args, kwargs)
        finally:
            self.inside_op = False

    def _examine(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        site, optimizer = current_site(), self.optimizer
        clips = site is not None and (site.origin or "").startswith(_CLIPPING_FILES)
        clips = clips and not is_inside("clip_grad_value_")  # Our remedies are for norms.
        copies, timer, start = copy_counts(), MetaTimer(), time.perf_counter()
        in_place = name.endswith("_") and (not name.endswith("__") or name in _AUGMENTED)
        is_timed = optimizer or clips or in_place
        result = timer.run(func, args, kwargs) if is_timed else func(*args, **kwargs)

        copied = copy_counts() != copies
        waited = copied and self._on_copy(name, start)
        timing = OpTime(1, timer.seconds, timer.meta_seconds, shim.is_enabled())
        if in_place and site is not None and not (optimizer or clips):
            self.in_place.setdefault(site, OpTime()).add(timing)
        if clips and site is not None:
            self.clips_for_trainer = is_called_from("transformers.trainer")
            self.clipping.setdefault(site._replace(origin=None), OpTime()).add(timing)
        # An op that waited for the device spent its time on something other than tracing.
        if optimizer and not waited:
            self.optimizer_ops.setdefault((optimizer, name, site), OpTime()).add(timing)
            self.spans.append(Span(name, self.step, start * 1e3, timer.seconds * 1e3))
        if self.whole_step and len(self.calls) < _MAX_CALLS:
            self._record_call(name, site, [*args, *kwargs.values()], result)
        return result

    def _record_call(self, name: str, site: Site | None, arguments: list[Any], result: Any) -> None:
        changed = arguments[:1] if result is None and name != "backward" else [result]
        output = next((x for x in _leaves(changed) if type(x) in _PLAIN and x.is_xla), None)
        if output is None:
            return
        graph = None
        # Each hash walks the whole graph, so one per line has to do.
        if (name, site) not in self._hashed and len(self._hashed) < _MAX_HASHES:
            self._hashed.add((name, site))
            graph = xla_runtime.pending_graph_hash(output)
        leaves = list(_leaves(arguments))
        shapes = tuple(_shape(x) for x in leaves if type(x) in _PLAIN)
        numbers = tuple(x for x in leaves if isinstance(x, int | float) and x == x)
        self.calls.append(Call(name, site, shapes, numbers, graph, self.optimizer))


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    # Comparing a dynamic size would run the graph that computes it.
    return tuple(size if type(size) is int else -1 for size in tensor.shape)


def _leaves(values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _leaves(value)
        elif isinstance(value, slice):
            yield from (value.start, value.stop, value.step)
        else:
            yield value

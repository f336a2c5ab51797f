"""`xla_optim.capture`: decides for each call whether to trace or to replay."""

import enum
import functools
import numbers
import threading
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from xla_optim.compat import spmd, xla_graphs, xla_runtime
from xla_optim.compat.tensors import is_xla, storage_id
from xla_optim.profiler.sites import Site
from xla_optim.replay.obstacles import Obstacle
from xla_optim.replay.recording import record
from xla_optim.replay.variant import NOT_RUN, Variant

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

MAX_VARIANTS = 16
# So many calls in a row without a replay show that there is no steady graph.
_MAX_MISSES = 4 * MAX_VARIANTS
_BY_VALUE = (numbers.Number, str, bytes, type(None), enum.Enum, torch.dtype, torch.device)

_running = threading.local()


def capture(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Experimental. Traces a training step on XLA a few times, and from then on replays its graph.

    A replay does not run the function's Python. Whatever changes between calls must be an argument,
    a device tensor that is changed in place, or an optimizer's option. Off XLA it only calls it.
    """
    threads = threading.local()  # Replicas may be threads, each with a device.

    @functools.wraps(function)
    def captured(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        is_nested = torch.compiler.is_compiling() or getattr(_running, "inside", False)
        if is_nested or not xla_runtime.is_imported():
            return function(*args, **kwargs)
        if not hasattr(threads, "calls"):
            threads.calls = _Calls(function)
        try:
            _running.inside = True
            result: _Result = threads.calls.call(args, kwargs)
        finally:
            _running.inside = False
        return result

    return captured


class _Calls:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._variants: list[Variant] = []  # The last one used comes first.
        self._device: torch.device | None = None
        self._traced = self._misses = self._obstacles = 0
        self._has_given_up = False

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = functools.partial(self._function, *args, **kwargs)
        leaves, tree = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self._device = self._device or next((x.device for x in tensors if is_xla(x)), None)
        if (device := self._device) is None:
            return self._run_somewhere(run)
        if xla_runtime.is_eager():
            return run()
        xla_graphs.begin_step(device)
        seed = xla_graphs.running_seed(device)
        try:
            key = None if self._has_given_up else (tree, _describe(leaves, tensors))
        except Obstacle as obstacle:
            key = self._give_up(obstacle)  # type: ignore[func-returns-value]
        if key is None:
            result = run()
        else:
            variant = next((x for x in self._variants if x.key == key and x.fits(tensors)), None)
            if variant is not None:
                self._variants.sort(key=lambda other: other is not variant)
                is_due = variant.is_due(tensors)
                if not is_due and (result := variant.replay(tensors)) is not NOT_RUN:
                    self._misses = 0
                    return result
            result = self._trace(run, key, tensors, variant)
        xla_graphs.end_step(device, seed)
        return result

    def _run_somewhere(self, run: Callable[[], Any]) -> Any:
        """No argument tells whether the function uses XLA."""
        before = xla_graphs.tensors_made()
        result = run()
        if xla_graphs.tensors_made() != before:
            self._device = xla_runtime.default_device()
            xla_graphs.end_step(self._device, xla_graphs.base_seed(self._device))
        return result

    def _trace(
        self, run: Callable[[], Any], key: object, tensors: list[Tensor], known: Variant | None
    ) -> Any:
        assert self._device is not None
        self._traced += 1
        self._misses += known is None
        result, outcome = record(run, self._device, key, tensors, locate=self._obstacles > 0)
        if isinstance(outcome, Obstacle):
            # Once is no pattern: first calls fill caches and make lazy modules.
            self._obstacles += 1
            self._variants = [other for other in self._variants if other is not known]
            if self._obstacles > 1:
                self._give_up(outcome)
            return result
        self._obstacles, (variant, graph) = 0, outcome
        change = known and known.difference(variant)
        if change and known and not known.is_from_first_call:
            remedy = "Pass what changes as an argument, or change a device tensor in place."
            self._give_up(Obstacle(f"{change} between two calls", remedy))
        elif self._misses > _MAX_MISSES:
            remedy = (
                "Pad inputs to a few shapes, and pass changing numbers as tensors on the device."
            )
            self._give_up(Obstacle("its arguments or its tensors differ on every call", remedy))
        else:
            variant.is_from_first_call = self._traced == 1
            if known and not change:
                variant.confirm(known, graph)
            others = [other for other in self._variants if other is not known and other.is_alive()]
            self._variants = [variant, *others[: MAX_VARIANTS - 1]]
        return result

    def _give_up(self, obstacle: Obstacle) -> None:
        self._has_given_up, self._variants = True, []
        code = getattr(self._function, "__code__", None)
        site = obstacle.site or Site(
            *((code.co_filename, code.co_firstlineno) if code else ("?", 0))
        )
        name = getattr(self._function, "__name__", "the function")
        message = (
            f"xla_optim.capture cannot replay {name}(), and traces it on every call: "
            f"{obstacle.cause} ({site.file}:{site.line}). {obstacle.remedy}"
        )
        warnings.warn_explicit(message, RuntimeWarning, site.file, site.line)


def _describe(leaves: list[Any], tensors: list[Tensor]) -> list[object]:
    """All about the arguments and the modes that the graph may depend on."""
    first_seen: dict[int, int] = {}
    found: list[object] = [torch.is_grad_enabled(), torch.is_inference_mode_enabled()]
    found += [
        torch.is_autocast_enabled("xla"),
        torch.get_autocast_dtype("xla"),
        torch.get_default_dtype(),
    ]
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            if not is_xla(leaf) or leaf.requires_grad:
                what = "requires a gradient" if is_xla(leaf) else f"is on {leaf.device}"
                raise Obstacle(
                    f"an argument {what}", "Pass plain tensors that are on the XLA device."
                )
            aliases = [first_seen.setdefault(x, len(found)) for x in (id(leaf), storage_id(leaf))]
            found.append((leaf.shape, leaf.dtype, aliases))
        elif isinstance(leaf, _BY_VALUE):
            found.append((type(leaf), repr(leaf)))
        elif isinstance(leaf, nn.Module | torch.optim.Optimizer) or callable(leaf):
            found.append(leaf)
        else:
            remedy = "Pass tensors and numbers, in tuples, lists or dictionaries."
            raise Obstacle(f"it cannot see into an argument of type {type(leaf).__name__}", remedy)
    return found + (list[object](xla_graphs.shardings(tensors)) if spmd.is_on() else [])

"""`xla_optim.watch()`: one warning when an optimizer reads values back or keeps recompiling."""

import sys
import warnings
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from xla_optim.compat import step_hooks, xla_counters, xla_runtime
from xla_optim.compat.step_hooks import StepArguments, wrap_closure
from xla_optim.compat.xla_counters import count
from xla_optim.swap.orphans import warn_of_orphans
from xla_optim.tools.profiler import remedies
from xla_optim.tools.profiler.counters import Meter
from xla_optim.tools.profiler.recorder import xla_params
from xla_optim.tools.profiler.session import DEFAULT_WARMUP
from xla_optim.tools.profiler.sites import current_site
from xla_optim.tools.profiler.text import plural

# "Keeps recompiling" means this many compiling steps within a window, after the warm-up.
_COMPILING_STEPS, _WINDOW = 4, 10


class WatchHandle:
    """Ends a watch on `remove()`."""

    def __init__(self, *hooks: RemovableHandle) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()


def watch(optimizer: torch.optim.Optimizer) -> WatchHandle:
    """Warn once if `optimizer.step()` keeps reading from the XLA device, or steps keep compiling.

    Works with any `torch.optim.Optimizer`, and is cheap enough to leave on.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"watch() needs a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if not step_hooks.are_supported(optimizer):
        raise TypeError(
            f"{type(optimizer).__name__} has no step hooks: watch the optimizer that it wraps"
        )
    return WatchHandle(
        optimizer.register_step_pre_hook(_before_step),
        optimizer.register_step_post_hook(_after_step),
    )


def watch_every_optimizer() -> WatchHandle:
    """Watch all optimizers of this process, present and future."""
    return WatchHandle(
        register_optimizer_step_pre_hook(_before_step),
        register_optimizer_step_post_hook(_after_step),
    )


class _Watch:
    """Watches one optimizer. Most steps read three cheap counters, and a few use a full `Meter`."""

    def __init__(self) -> None:
        self.warned = False
        self._steps = 0
        self._stepping = False
        self._compiles = 0
        self._compiling_steps: deque[int] = deque(maxlen=_COMPILING_STEPS)
        self._fetches = 0
        self._meter: Meter | None = None
        self._found: Counter[str] = Counter()
        self._has_read = False

    def before_step(self) -> None:
        self._stepping = True
        # `.cpu()` moves no cheap counter, so steps 1, 2, 4, 8 and so on are metered in any case.
        if self._found or self._steps & (self._steps + 1) == 0:
            self._found.clear()
            self._meter = Meter()
        self._fetches = count("xla::_to_cpu")

    def unwatched(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run_unwatched(*args: Any, **kwargs: Any) -> Any:
            self._collect()
            result = closure(*args, **kwargs)
            self._fetches = count("xla::_to_cpu")
            if self._meter is not None:
                self._meter.read()
            return result

        return run_unwatched

    def after_step(self, optimizer: type) -> str | None:
        """The problem and its remedy, once there is one."""
        if not self._stepping:
            return None  # Watched twice, or a subclass that calls its base's `step()`.
        self._stepping = False
        self._steps += 1
        if self._steps == 1:
            warn_of_orphans()
        self._collect()
        self._meter = None
        if self._found:
            # Once is fine: making or loading state may read.
            if self._has_read:
                found = " and ".join(plural(n, noun) for noun, n in self._found.most_common(3))
                remedy = remedies.for_optimizer(optimizer)
                return f"step {self._steps} waited for the device, for {found}. {remedy}"
            self._has_read = True

        compiles = count("UncachedCompile") - xla_runtime.own_compiles
        before, self._compiles = self._compiles, compiles
        # A step's graph compiles at its sync, so it shows here one step later.
        if compiles != before and compiles and self._steps > DEFAULT_WARMUP + 1:
            recent = self._compiling_steps
            recent.append(self._steps)
            if len(recent) == _COMPILING_STEPS and recent[-1] - recent[0] < _WINDOW:
                return (
                    f"training keeps recompiling: {_COMPILING_STEPS} of the last "
                    f"{recent[-1] - recent[0] + 1} steps compiled a new graph. "
                    + remedies.for_repeated_compiles(optimizer)
                )
        return None

    def _collect(self) -> None:
        if self._meter is not None:
            events = self._meter.read()
            self._found += Counter({"host read": events.host_reads})
            self._found += Counter(
                {f"{op} CPU fallback": n for op, n in events.fallbacks_by_op.items()}
            )
        elif fetches := count("xla::_to_cpu") - self._fetches:
            self._found += Counter({"read-back": fetches})


# By id, because a weak dictionary would add a good part to the cost of a step.
_watches: dict[int, _Watch] = {}


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> StepArguments | None:
    if is_dynamo_compiling():
        return None
    state = _watches.get(id(optimizer))
    if state is None:
        if not xla_counters.are_available():
            return None
        state = _watches[id(optimizer)] = _Watch()
        weakref.finalize(optimizer, _watches.pop, id(optimizer))
    if state.warned:
        return None
    state.before_step()
    return wrap_closure(args, kwargs, state.unwatched) if kwargs or len(args) > 1 else None


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        return
    state = _watches.get(id(optimizer))
    if state is not None and (problem := state.after_step(type(optimizer))):
        state.warned = True
        if xla_params(optimizer):
            _warn(type(optimizer), problem)


def _warn(optimizer: type, problem: str) -> None:
    message = (
        f"{remedies.qualified_name(optimizer)}: {problem} "
        "`xla-optim profile your_script.py` shows the lines."
    )
    site = current_site()
    file, line = (site.file, site.line) if site else (sys.argv[0], 0)
    warnings.warn_explicit(message, RuntimeWarning, file, line)

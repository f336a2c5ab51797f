"""Watches a traced call for what a replay could not do again."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from xla_optim.compat import xla_runtime
from xla_optim.optimizer import Optimizer
from xla_optim.profiler.counters import Meter
from xla_optim.profiler.hooks import wrapped
from xla_optim.profiler.sites import Site, current_site


class Obstacle(Exception):
    def __init__(self, cause: str, remedy: str, site: Site | None = None) -> None:
        super().__init__(cause)
        self.cause, self.remedy, self.site = cause, remedy, site


class Lookout(TorchFunctionMode):
    """As a mode it looks after every op, which is slow but finds the line."""

    def __init__(self) -> None:
        super().__init__()
        self.found: Obstacle | None = None
        self._meter = Meter()

    def note(self, cause: str, remedy: str, site: Site | None = None) -> None:
        self.found = self.found or Obstacle(cause, remedy, site)

    @contextlib.contextmanager
    def watching(self, *, locate: bool) -> Iterator[None]:
        seeds = _host_seeds()
        with (
            register_optimizer_step_pre_hook(self._before_step),
            wrapped(xla_runtime.bindings(), xla_runtime.STEP_MARKER, self._noting_syncs),
            wrapped(torch.optim.lr_scheduler.LRScheduler, "step", self._noting_schedules),
            self if locate else contextlib.nullcontext(),
        ):
            yield
        self.look(lambda: None)
        if _host_seeds() != seeds:
            self.note(
                "it draws random numbers on the host", "Draw them on the device, or pass them in."
            )

    def look(self, site: Callable[[], Site | None] = current_site) -> None:
        events = self._meter.read()
        if events.fallbacks:
            remedy = "Build it from ops that torch_xla lowers."
            self.note(f"{next(iter(events.fallbacks))} falls back to the CPU", remedy, site())
        elif events.host_reads:
            remedy = "Return the tensor, and read it after the call."
            self.note("it reads a value from the device", remedy, site())
        elif events.executions:
            remedy = "Leave out torch.compile and syncs: the whole call is one graph."
            self.note("it launches a graph of its own", remedy, site())

    def ignore(self) -> None:
        """Forgets what has happened since the last look."""
        self._meter.read()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.found is None and not torch.compiler.is_compiling():
            self.look()
        return result

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            cause = f"{type(optimizer).__name__} is not one of xla_optim's optimizers"
            self.note(cause, "Use one of those, or xla_optim.convert(optimizer).", current_site())

    def _noting_syncs(self, sync: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.note("it syncs", "Remove that: the call launches itself.", current_site())
            return sync(*args, **kwargs)

        return noted

    def _noting_schedules(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self.note("it steps a scheduler", "Step that after the call.", current_site())
            return step(*args, **kwargs)

        return noted


def _host_seeds() -> object:
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), repr(np.random.get_state())

"""Chooses between our `step` and that of the script's own class."""

import functools
import inspect
import itertools
import re
import sys
import weakref
from types import MethodType
from typing import Any

import torch

from xla_optim import optimizers
from xla_optim.compat.tensors import is_plain
from xla_optim.libraries.table import Match
from xla_optim.optimizer import Optimizer, groups_of
from xla_optim.swap import forced
from xla_optim.swap.notices import notify_once


class Originals:
    """The methods, and the functions of torch.optim, that a class's own step may call."""

    def __init__(self, match: Match) -> None:
        kind = match.imported_class()
        classes = kind.__mro__[: kind.__mro__.index(torch.optim.Optimizer)]
        methods = {name for each in classes for name in vars(each) if re.match("_[a-z]", name)}
        parts = [(kind, name) for name in ("step", *sorted(methods))]
        for module in {sys.modules[each.__module__] for each in classes}:
            if module.__name__.startswith("torch.optim."):
                parts += [(module, name) for name in vars(module)]
        self._parts = [part for part in parts if inspect.isfunction(getattr(*part))]
        self._homes = ("torch.", "typing", "xla_optim.swap.", f"{match.package}.")
        self._known: list[Any] = []
        self._are_patched = False

    def are_patched(self) -> bool:
        parts = list(itertools.starmap(getattr, self._parts))
        if parts != self._known:
            self._known, self._are_patched = parts, any(map(self.is_foreign, parts))
        return self._are_patched

    def is_foreign(self, method: Any) -> bool:
        """Whether it is, or wraps, code from outside its library, which we would not run."""
        home = getattr(method, "__globals__", {}).get("__name__", "")
        if not f"{home}.".startswith(self._homes):
            return True
        return hasattr(method, "__wrapped__") and self.is_foreign(method.__wrapped__)


originals_of = functools.cache(Originals)


class Step:
    """Ours, unless the script has patched any part of its class's own, or that one is faster."""

    def __init__(self, match: Match) -> None:
        self._match, self._originals = match, originals_of(match)
        self._kind = match.imported_class()
        own: Any = optimizers.BY_NAME[match.ours]
        self._ours: Any = Optimizer.profile_hook_step(inspect.unwrap(own.step))
        self._ours.hooked = True
        self._faster = self._choosing() if match.package == "torch" else self._ours

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self._ours
        if torch.compiler.is_compiling():
            return functools.partial(self._ours, optimizer)  # Dynamo cannot bind a method.
        # An adopted optimizer's state has a form that its library cannot step.
        if self._match.habits or not self._originals.are_patched():
            return MethodType(self._faster, optimizer)
        notify_once(f"going back to {self._kind.__name__}'s own step, which has been patched")
        patched = self._kind.step.__get__(optimizer, owner)
        if not forced.OPTIONS:
            return patched

        @functools.wraps(self._ours)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            why = "whose step has been patched since it was made"
            idle = [x for x in forced.OPTIONS if all(x not in y for y in groups_of(optimizer))]
            forced.check_unswapped(optimizer, why, apart_from=idle, is_strict=True)
            return patched(*args, **kwargs)

        return MethodType(step, optimizer)

    def _choosing(self) -> Any:
        """It decides at an optimizer's first step, when its devices and gradients are known."""
        reasons: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

        @functools.wraps(self._ours)
        def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or len(args) > 1 or "found_inf" in kwargs:
                return self._ours(optimizer, *args, **kwargs)
            if optimizer not in reasons:
                reasons[optimizer] = why = _why_torchs_is_faster(optimizer)
                if why:
                    notify_once(f"going back to {self._match.title}'s own step, {why}")
            run = self._kind.step if reasons[optimizer] and not forced.OPTIONS else self._ours
            return run(optimizer, *args, **kwargs)

        return step


def _why_torchs_is_faster(optimizer: Any) -> str | None:
    """Only on the CPU and on CUDA, and never where a script would lose a result of ours."""
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    if forced.OPTIONS or not all(
        (x.is_cpu or x.is_cuda) and is_plain(x) and x.itemsize > 2 for x in params
    ):
        return None
    if any(param.grad is not None and param.grad.is_sparse for param in params):
        return "which is faster for sparse gradients"
    for flag, values in (
        ("fused", (True, False)),
        ("foreach", (False,)),
        ("differentiable", (True,)),
    ):
        if all(group.get(flag) in values for group in groups):
            return f"which is no slower with {flag}={groups[0][flag]} off XLA"
    return None

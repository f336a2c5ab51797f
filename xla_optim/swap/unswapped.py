"""Says why an optimizer is not swapped, and sees to it that no option is lost on it unnoticed."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from xla_optim.compat.step_hooks import outside_dynamo
from xla_optim.libraries import table
from xla_optim.optimizer import Optimizer
from xla_optim.swap import forced
from xla_optim.swap.notices import notify_once
from xla_optim.swap.stand_in import StandIn

_TORCHS_TABLES = ("state", "param_groups")

_kept: weakref.WeakSet[Any] = weakref.WeakSet()
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def watch() -> RemovableHandle:
    return register_optimizer_step_pre_hook(_before_any_step)


def kept(optimizer: Any, why: str) -> Any:
    kind = type(optimizer)
    match = table.match_of(kind)
    notify_once(f"keeping {match.title if match else f'{kind.__module__}.{kind.__name__}'}, {why}")
    _kept.add(optimizer)
    return optimizer


def is_kept(optimizer: Any) -> bool:
    return optimizer in _kept


def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # A notice alone is not worth a break in a compiled step.
    if not isinstance(optimizer, StandIn) and (forced.OPTIONS or not torch.compiler.is_compiling()):
        _check(optimizer)


@outside_dynamo
def _check(optimizer: torch.optim.Optimizer) -> None:
    if optimizer in _checked:
        return
    inside = tree_leaves([x for key, x in vars(optimizer).items() if key not in _TORCHS_TABLES])
    if not any(isinstance(x, torch.optim.Optimizer) for x in inside):  # A wrapper passes it on.
        is_ours = isinstance(optimizer, Optimizer)
        if not (is_ours or is_kept(optimizer)):
            kept(optimizer, _reason(type(optimizer)))
        groups = optimizer.param_groups if is_ours else [{}]
        own = [name for name in forced.OPTIONS if any(name in group for group in groups)]
        forced.check_unswapped(optimizer, "which is not swapped", apart_from=own)
    _checked.add(optimizer)


def _reason(kind: type) -> str:
    if match := table.match_of(kind):
        return "which is swapped only on XLA" if match.only_on_xla else "which was made earlier"
    if base := next(filter(None, map(table.match_of, kind.__mro__)), None):
        return f"which is a subclass of {base.title}, and may compute something else"
    if reason := table.NOT_OFFERED.get(kind.__module__):
        return f"because {reason}"
    return "for which xla_optim has no equivalent"

"""Keeps the result of `convert` or `combine` in step with the optimizers it was made from.

They hold the same group dictionaries and the same state, so a scheduler or an edit acts through
any of them. Loading a state dict puts new dictionaries into one, which are then copied back.
"""

import operator
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from xla_optim.compat import step_hooks
from xla_optim.state.shared import Shared


class _Relative(NamedTuple):
    optimizer: weakref.ref[Any]
    groups: list[dict[str, Any]]  # The list that it should hold.
    own_groups: list[dict[str, Any]]  # What was in that list when we last looked.


class Family:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        """Joins the optimizers, which already share their groups, and their present families."""
        earlier = dict.fromkeys(filter(None, map(family_of, optimizers)))
        for family in earlier:
            family.reconcile()
        everyone = [*optimizers, *(x for family in earlier for x in family.optimizers())]
        everyone = list({id(optimizer): optimizer for optimizer in everyone}.values())
        self._state: dict[Any, Any] = defaultdict(dict)
        for optimizer in reversed(everyone):
            self._state.update(optimizer.state)
        self._shared = Shared()
        self._switches: dict[int, set[str]] = defaultdict(set)  # By the id of a group.
        self._relatives = [
            _Relative(weakref.ref(x), x.param_groups, list(x.param_groups)) for x in everyone
        ]
        for optimizer in everyone:
            if optimizer not in _families:
                optimizer.register_load_state_dict_post_hook(_after_loading, prepend=True)
            _families[optimizer], optimizer.state = self, self._state
            self._share_extras(optimizer, replace=False)

    def optimizers(self) -> list[Any]:
        return [x for relative in self._relatives if (x := relative.optimizer()) is not None]

    def reconcile(self) -> None:
        """Takes over the groups and the state that any of them has been given in place of ours."""
        for reference, groups, own_groups in self._relatives:
            if (optimizer := reference()) is None:
                continue
            current = list(optimizer.param_groups)
            if optimizer.param_groups is not groups or any(
                map(operator.is_not, current, own_groups)
            ):
                for own, new in zip(own_groups, current, strict=False):
                    contents = dict(new)
                    own.clear()
                    own.update(contents)
                groups[:] = [*own_groups[: len(current)], *current[len(own_groups) :]]
                optimizer.param_groups = groups
            own_groups[:] = groups
            if optimizer.state is not self._state:
                for param in (param for group in groups for param in group["params"]):
                    self._state.pop(param, None)
                self._state.update(optimizer.state)
                optimizer.state = self._state

    def before_step(self) -> None:
        self.reconcile()
        for optimizer in self.optimizers():
            step_hooks.mark_stepped(optimizer)

    def after_loading(self, optimizer: Any) -> None:
        self.reconcile()
        self._share_extras(optimizer, replace=True)

    def _share_extras(self, optimizer: Any, *, replace: bool) -> None:
        """Shares what our optimizers keep outside `state`: their counters and their switches."""
        if stepper := getattr(optimizer, "_xla_optim_stepper", None):
            own, counters = stepper.shared, self._shared.counters
            counters.update(own.counters if replace else own.counters | counters)
            own.counters = counters
            for index, group in enumerate(optimizer.param_groups):
                names, used = self._switches[id(group)], set(own.switches[index])
                if replace:
                    names.clear()
                names.update(used)
                own.switches[index] = names
        for other in self.optimizers():
            if stepper := getattr(other, "_xla_optim_stepper", None):
                stepper.restart(stepper.shared)


_families: weakref.WeakKeyDictionary[torch.optim.Optimizer, Family] = weakref.WeakKeyDictionary()


def family_of(optimizer: torch.optim.Optimizer) -> Family | None:
    return _families.get(optimizer) if _families else None


def _after_loading(optimizer: torch.optim.Optimizer) -> None:
    if family := family_of(optimizer):
        family.after_loading(optimizer)

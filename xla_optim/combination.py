"""Several optimizers as one: one update, one norm, one decision to skip and one state dict."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.compat import step_hooks
from xla_optim.conversion import convert
from xla_optim.optimizer import Optimizer
from xla_optim.rule import Rule
from xla_optim.step.family import Family
from xla_optim.step.groups import entries


def combine(
    *optimizers: torch.optim.Optimizer,
    max_grad_norm: float | None = None,
    grad_norm_type: float | None = None,
    skip_nonfinite: bool | None = None,
) -> Optimizer:
    """One optimizer with the groups and the state of these, in this order.

    An option that is left out is taken from those that have it. torch.optim's are converted.
    """
    members = [
        member
        for optimizer in map(convert, optimizers)
        for member in (optimizer.optimizers if isinstance(optimizer, Combined) else [optimizer])
    ]
    if not members:
        raise ValueError("combine() needs at least one optimizer")
    owners: dict[int, int] = {}
    for number, member in enumerate(members):
        for entry in entries(member.param_groups):
            if owners.setdefault(id(entry.param), number) != number:
                raise ValueError(
                    f"The {entry.label} of optimizer {number} is also in optimizer "
                    f"{owners[id(entry.param)]}, so it would be updated twice"
                )
    recipes = [member._xla_optim_stepper.recipe for member in members]
    adapting = [type(recipe.rule) for recipe in recipes if recipe.optimizer_scalars()]
    if len(set(adapting)) < len(adapting):
        raise ValueError(
            "Two of the optimizers run one rule that keeps state for the whole optimizer, and "
            "would mix their sums. Give all of their groups to one optimizer."
        )
    groups = [group for member in members for group in member.param_groups]
    given = {
        "max_grad_norm": max_grad_norm,
        "grad_norm_type": grad_norm_type,
        "skip_nonfinite": skip_nonfinite,
    }
    shared: dict[str, Any] = {}
    for name, value in given.items():
        values = [value] * (value is not None) + [
            g[name] for g in groups if options.is_set(g, name)
        ]
        options.check_agreement([{name: each} for each in values])
        shared |= {name: values[0]} if values else {}
    options.check_group({}, shared, 0, ())
    for member in members:
        for index, group in enumerate(member.param_groups):
            member._xla_optim_stepper.recipe.check_group(group | shared, index)
    for group in groups:
        group.update(shared)
    return Combined(members, shared)


class Combined(Optimizer):
    """What `combine` returns. It shares its groups and its state with its `optimizers`."""

    rule = Rule()

    def __init__(self, optimizers: list[Optimizer], shared: dict[str, Any]) -> None:
        self.optimizers = optimizers
        # Schedulers look here for what every group has.
        first, *others = (optimizer.defaults for optimizer in optimizers)
        common = {name: x for name, x in first.items() if all(name in other for other in others)}
        if not all(other.get("fused") for other in others):
            common.pop("fused", None)
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self._is_complete = False
        super().__init__(groups, common | shared)
        self._link()

    def step(
        self, closure: Callable[[], Any] | None = None, found_inf: Tensor | None = None
    ) -> Any:
        for member in self.optimizers:
            step_hooks.run_own(member, before=True)
        loss = inspect.unwrap(Optimizer.step)(self, closure, found_inf)  # Without its hooks.
        for member in self.optimizers:
            step_hooks.run_own(member, before=False)
        return loss

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_complete:
            raise RuntimeError(_ADD_FIRST)
        self.param_groups.append(param_group)

    def __repr__(self) -> str:
        """Each member with its options, and which parameters it has."""
        lines = []
        for member in self.optimizers:
            for group in member.param_groups:
                params, hidden = group["params"], ("params", "param_names")
                shown = ", ".join(f"{key}={x!r}" for key, x in group.items() if key not in hidden)
                count = sum(param.numel() for param in params)
                lines += [f"{type(member).__name__}: {len(params)} tensors, {count:,} elements"]
                names = (re.sub(r"\.\d+\.(?=.*\.)", ".*.", x) for x in group.get("param_names", ()))
                lines += [f"    {line}" for line in (shown, *dict.fromkeys(names))]
        return "\n    ".join([f"{type(self).__name__} (", *lines]) + "\n)"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "optimizers" in state:  # `load_state_dict` comes through here too.
            self._link()

    def __getattr__(self, name: str) -> Any:
        """`train` and `eval` exist if a member has them, which is how frameworks decide."""
        members = vars(self).get("optimizers", ()) if name in ("train", "eval") else ()
        if methods := [getattr(member, name) for member in members if hasattr(member, name)]:
            return functools.partial(_call_all, methods)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _link(self) -> None:
        stepper = self._xla_optim_stepper
        stepper.group_recipes = []
        for member in self.optimizers:
            own, start = member._xla_optim_stepper, len(stepper.group_recipes)
            stepper.group_recipes += [own.recipe] * len(member.param_groups)
            stepper.zero_wrapper = stepper.zero_wrapper or own.zero_wrapper
            stepper.state_sharding = stepper.state_sharding or own.state_sharding
            member.param_groups[:] = self.param_groups[start : len(stepper.group_recipes)]
            own.refusal_of_groups = _ADD_FIRST
        Family([self, *self.optimizers])
        self._is_complete = True


_ADD_FIRST = "A combined optimizer takes no more groups. Add them to a member before combine()."


def _call_all(methods: list[Any]) -> None:
    for method in methods:
        method()

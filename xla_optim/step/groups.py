"""Parameter groups: their parameters, and the options that they may have."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.backends.platforms import platform_of
from xla_optim.rule import Rule
from xla_optim.transforms.base import Transform
from xla_optim.transforms.storage import check_rule, underflows

Groups: TypeAlias = Sequence[dict[str, Any]]


class Entry(NamedTuple):
    """One parameter in its place."""

    group: int
    position: int
    param: Tensor
    label: str


def entries(groups: Groups) -> Iterator[Entry]:
    position = 0
    for index, group in enumerate(groups):
        names = group.get("param_names") or ()
        for place, param in enumerate(group["params"]):
            name = repr(names[place]) if place < len(names) else f"{place} of group {index}"
            yield Entry(index, position, param, f"parameter {name}")
            position += 1


def with_float_state(groups: Groups) -> set[int]:
    """The ids of the parameters that their group's `state_bits` leaves out."""
    coded = (group for group in groups if group.get("state_bits"))
    return {id(x["params"][place]) for x in coded for place in x.get(options.FLOAT_STATE, ())}


def asks_for_device_scalars(group: Mapping[str, Any], device: torch.device) -> bool:
    """Whether torch would keep this group's counts on the device."""
    fused = options.get(group, "fused") and device.type not in ("cpu", "meta")
    for_graphs = (options.get(group, "capturable") or fused) and platform_of(device).has_graphs
    return bool(for_graphs or options.get(group, "differentiable"))


@dataclass(eq=False)
class Recipe:
    """What an optimizer's constructor has settled: the rule, and the options that it knows."""

    owner: str
    rule: Rule
    transforms: tuple[type[Transform], ...]
    defaults: Mapping[str, Any]
    opted_in: frozenset[str] = frozenset()  # Those of `options.OPT_IN` that it turned on.
    _warned: set[str] = field(default_factory=set)
    _lacking: dict[str, Any] = field(default_factory=dict)  # The options that `defaults` lack.
    _known_from: object = None

    def check_group(self, group: dict[str, Any], index: int) -> None:
        defaults = {**self.rule.extra_options, **self.defaults}
        for name in self.rule.self_checked:
            if hasattr(group.get(name), "__len__"):
                defaults.pop(name, None)
        options.check_group(defaults, group, index, self.opted_in)
        self.rule.check_group({**self.rule.extra_options, **self.defaults, **group})
        check_rule({**self.defaults, **group}, self.rule, self.owner, index)
        for key, advice in self.rule.foreign_options.items():
            if key in group and key not in self.defaults:
                self.warn_once(f"{self.owner} ignores {key!r} in a parameter group. {advice}")

    def initial_scalars(self, group: Mapping[str, Any]) -> dict[str, float]:
        """The state that the rule keeps in the group, for that group or for the whole optimizer."""
        known = {**self.rule.extra_options, **self.defaults, **group}
        return {**self.rule.init_group(known), **self.rule.init_optimizer(known)}

    def optimizer_scalars(self) -> tuple[str, ...]:
        return tuple(self.rule.init_optimizer({**self.rule.extra_options, **self.defaults}))

    def migrate(self, saved: dict[str, Any]) -> None:
        """Updates a saved group, or saved defaults, with an option that is no longer accepted."""
        if underflows(saved, self.rule):
            saved["state_dtype"] = torch.float32  # Unlike bfloat16, it holds every float16.

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)

    def known_options(self) -> dict[str, Any]:
        """The options that a step reads, each with its value for a group that lacks it."""
        if self._known_from != (self.defaults.keys(), self.opted_in):
            is_off = set(options.OPT_IN) - self.opted_in
            ours = {name: x for name, x in options.DEFAULTS.items() if name not in is_off}
            ours.update(self.rule.extra_options)
            self._lacking = {name: x for name, x in ours.items() if name not in self.defaults}
            self._known_from = set(self.defaults), self.opted_in
        return {**self.defaults, **self._lacking}

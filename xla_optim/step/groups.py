"""Reads parameter groups: their parameters, and their options on every step."""

import itertools
import operator
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.ir import settings
from xla_optim.ir.settings import Settings
from xla_optim.rule import Rule
from xla_optim.transforms.precision import underflows

Groups: TypeAlias = Sequence[dict[str, Any]]

_IMMUTABLE = (float, int, str, type(None), torch.dtype)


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


@dataclass(eq=False)
class Recipe:
    """What an optimizer's constructor has settled: the rule, and the options that it knows."""

    owner: str
    rule: Rule
    defaults: Mapping[str, Any]
    asked: frozenset[str] = frozenset()  # Those of `options.OPT_IN` that it turned on.
    _warned: set[str] = field(default_factory=set)

    def check_group(self, group: dict[str, Any], index: int) -> None:
        options.check_group({**self.rule.extra_options, **self.defaults}, group, index, self.asked)
        self.rule.check_group({**self.rule.extra_options, **self.defaults, **group})
        if underflows({**self.defaults, **group}, self.rule):
            raise ValueError(
                f"{self.owner} divides by its state, so group {index} cannot have "
                "state_dtype=torch.float16: the square of a gradient below 0.0002 would be zero, "
                "and the step huge. Pass torch.bfloat16, which takes the same memory, or leave "
                "state_dtype unset."
            )
        for key, advice in self.rule.foreign_options.items():
            if key in group and key not in self.defaults:
                self.warn_once(f"{self.owner} ignores {key!r} in a parameter group. {advice}")

    def migrate(self, saved: dict[str, Any]) -> None:
        """Mends a stored group, or stored defaults, that earlier releases took and this refuses."""
        if underflows(saved, self.rule):
            saved["state_dtype"] = torch.float32  # It holds every float16, and bfloat16 does not.

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)

    def known_options(self) -> dict[str, Any]:
        """What to read from a group, with the values for a group that lacks it."""
        ours = {name: x for name, x in options.DEFAULTS.items() if name not in options.OPT_IN}
        ours.update(self.rule.extra_options)
        return {
            **self.defaults,
            **{name: x for name, x in ours.items() if name not in self.defaults},
        }


class GroupReader:
    """Reads one group. While only Python floats change, that takes a few microseconds."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._values: list[Any] = []
        self._settings: Settings | None = None

    def read(
        self, group: Mapping[str, Any], recipe: Recipe, known: Mapping[str, Any], used: set[str]
    ) -> Settings:
        """`used` has the switches that have been non-zero, and gains the ones that are now."""
        names, values = list(known), list(map(group.get, known, known.values()))
        if self._settings is not None and names == self._names and self._patch(values, recipe):
            self._values = values
            return self._settings
        found = {
            options.opted_in(name) if name in recipe.asked else name: value
            for name, value in zip(names, values, strict=True)
            if name in recipe.defaults
            or name not in options.DEFAULTS
            or options.is_set(group, name)
        }
        for name in recipe.rule.switches:
            if (isinstance(found[name], Tensor) and not found[name].is_cpu) or found[name] != 0:
                used.add(name)
            found[f"_uses_{name}"] = name in used
        read = settings.read(found, {*options.STATIC, *recipe.rule.static})
        self._settings = None
        self._names, self._values = names, values
        self._settings = read if all(map(_is_immutable, values)) else None
        return read

    def _patch(self, values: list[Any], recipe: Recipe) -> bool:
        assert self._settings is not None
        changed = map(operator.is_not, values, self._values)
        for place in itertools.compress(itertools.count(), changed):
            name, value, old = self._names[place], values[place], self._values[place]
            numbers = value if type(value) is tuple else (value,)
            span = self._settings.places.get(
                options.opted_in(name) if name in recipe.asked else name
            )
            if span is None or span.stop - span.start != len(numbers) or not numbers:
                return False
            is_alike = (
                type(old) is tuple and len(old) == len(numbers)
                if numbers is value
                else type(old) is not tuple
            )
            if not (is_alike and all(isinstance(x, float) for x in numbers)):
                return False
            if name in recipe.rule.switches and not old:
                return False
            self._settings.numbers[span] = numbers
        return True


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)

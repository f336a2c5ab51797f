"""Reads a parameter group's options on every step."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xla_optim import options
from xla_optim.ir import settings
from xla_optim.ir.settings import Settings
from xla_optim.step.groups import Recipe

_IMMUTABLE = (float, int, str, type(None), torch.dtype)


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
            options.traced_name(name) if name in recipe.opted_in else name: value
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
                options.traced_name(name) if name in recipe.opted_in else name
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

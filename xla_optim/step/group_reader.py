"""Reads the options of all parameter groups, on every step."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from xla_optim import options
from xla_optim.ir import settings
from xla_optim.ir.settings import Number, Settings
from xla_optim.state.counts import is_on_a_device
from xla_optim.step.groups import Groups, Recipe

_IMMUTABLE = (float, int, str, type(None), torch.dtype, np.generic)


class _Slot(NamedTuple):
    """Where the numbers of one group's option go."""

    numbers: list[Number]
    span: slice
    structure: Any
    is_static: bool
    keeps_tensors: bool


class GroupReader:
    """Remembers what it has read, and looks again only at values that may have changed.

    Those are the values that have been replaced, and those that can be edited in place, such as a
    list of betas or a tensor. Only a change of structure makes it read everything again.
    """

    def __init__(self) -> None:
        self._sources: object = None
        self._settings: list[Settings] = []
        # These describe the options of all groups, one group after another.
        self._values: list[Any] = []
        self._slots: list[_Slot | None] = []
        self._mutable: set[int] = set()

    def read(
        self, groups: Groups, recipes: Sequence[Recipe], switches: Mapping[int, set[str]]
    ) -> list[Settings]:
        """Each group's `switches` are those that have been non-zero, and gain those that are."""
        known = {recipe: recipe.known_options() for recipe in dict.fromkeys(recipes)}
        by_group = zip(groups, map(known.__getitem__, recipes), strict=True)
        values = list(
            itertools.chain.from_iterable([map(x.get, own, own.values()) for x, own in by_group])
        )
        sources = (list(recipes), list(map(list, known.values())))
        if sources != self._sources or not self._refresh_numbers(values):
            self._sources, self._slots = None, []
            self._settings = [
                self._read_group(group, recipe, known[recipe], switches[index])
                for index, (group, recipe) in enumerate(zip(groups, recipes, strict=True))
            ]
            self._mutable = {place for place, x in enumerate(values) if not _is_immutable(x)}
        self._sources, self._values = sources, values
        return self._settings

    def _refresh_numbers(self, values: list[Any]) -> bool:
        """Returns False if more than numbers may have changed."""
        replaced = itertools.compress(itertools.count(), map(operator.is_not, values, self._values))
        for place in self._mutable.union(replaced):
            slot, value = self._slots[place], values[place]
            if slot is None or not (place in self._mutable or _is_immutable(value)):
                return False
            numbers: list[Number] = []
            if slot.structure != (
                settings.frozen(value)
                if slot.is_static
                else settings.describe(value, numbers, slot.keeps_tensors)
            ):
                return False
            slot.numbers[slot.span] = numbers
        return True

    def _read_group(
        self, group: Mapping[str, Any], recipe: Recipe, known: Mapping[str, Any], used: set[str]
    ) -> Settings:
        keys = {
            name: options.traced_name(name) if name in recipe.opted_in else name for name in known
        }
        found = {
            keys[name]: group.get(name, default)
            for name, default in known.items()
            if name in recipe.defaults
            or name not in options.DEFAULTS
            or options.is_set(group, name)
        }
        for name in recipe.rule.switches:
            if is_on_a_device(found[name]) or found[name] != 0:
                used.add(name)
            found[f"_uses_{name}"] = name in used
        static = {*options.STATIC, *recipe.rule.static}
        read = settings.read(found, static)
        keeps_tensors = bool(found.get("differentiable"))
        slots = {
            key: _Slot(read.numbers, read.places[key], structure, key in static, keeps_tensors)
            for key, structure in read.structure
            if key in used or key not in recipe.rule.switches  # Any new value may switch it on.
        }
        self._slots += map(slots.get, keys.values())
        return read


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else isinstance(value, _IMMUTABLE)

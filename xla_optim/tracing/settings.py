"""Splits a parameter group's options into structure, which is traced, and run-time numbers."""

import enum
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xla_optim.graph import Kind, Level, Value, leaf
from xla_optim.options import FLAGS
from xla_optim.rule import UNTRACEABLE

Number: TypeAlias = float | Tensor
Structure: TypeAlias = tuple[tuple[str, Any], ...]


class Slot(enum.Enum):
    """Stands in the structure for a number, whose value must never enter a cache key."""

    HOST = enum.auto()
    DEVICE = enum.auto()


class Settings(NamedTuple):
    structure: Structure
    numbers: list[Number]


# Users pass 0 and 1 for these as well as booleans.
_FLAGS = frozenset(FLAGS)
_LONGEST_TUPLE = 8  # A tensor of up to so many numbers, such as `betas`, is a tuple of them.


def read(options: Mapping[str, Any], static: Sequence[str]) -> Settings:
    found: list[Number] = []
    keep_tensors = bool(options.get("differentiable"))

    def describe(value: Any) -> Any:
        if value is None or isinstance(value, bool | str | torch.dtype):
            return value
        if isinstance(value, float | int | numbers.Real):
            found.append(float(value))
            return Slot.HOST
        if isinstance(value, Tensor):
            if value.numel() != 1:
                is_few = value.ndim == 1 and len(value) <= _LONGEST_TUPLE
                return tuple([describe(item) for item in value]) if is_few else UNTRACEABLE
            on_host = value.is_cpu and not keep_tensors
            found.append(value.item() if on_host else value)
            return Slot.HOST if on_host else Slot.DEVICE
        if isinstance(value, np.ndarray | np.generic):
            return describe(value.tolist())
        if isinstance(value, Sequence):
            return tuple([describe(item) for item in value])
        return _frozen(value)

    structure = [
        (name, _frozen(value) if name in _FLAGS or name in static else describe(value))
        for name, value in options.items()
    ]
    return Settings(tuple(structure), found)


def symbols(structure: Structure) -> tuple[dict[str, Any], list[Value]]:
    """The options as a rule sees them, and the inputs that stand for `Settings.numbers`."""
    inputs: list[Value] = []

    def symbol(slot: Slot) -> Value:
        level = Level.HOST if slot is Slot.HOST else Level.DEVICE
        inputs.append(leaf("number", len(inputs), Kind.FLOAT, level))
        return inputs[-1]

    return {name: _substitute(part, symbol) for name, part in structure}, inputs


def fill(structure: Structure, found: Sequence[Number]) -> dict[str, Any]:
    """The inverse of `read`."""
    remaining = iter(found)
    return {name: _substitute(part, lambda _: next(remaining)) for name, part in structure}


def _substitute(part: Any, replace: Callable[[Slot], Any]) -> Any:
    if isinstance(part, tuple):
        return tuple([_substitute(item, replace) for item in part])
    return replace(part) if isinstance(part, Slot) else part


def _frozen(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple([_frozen(item) for item in value])
    try:
        hash(value)
    except TypeError:
        return UNTRACEABLE
    return value

"""Splits a parameter group's options into structure, which is traced, and run-time numbers."""

import enum
import numbers
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from xla_optim.ir.graph import Kind, Level, Value, leaf
from xla_optim.ir.primitives import Op

Number: TypeAlias = float | Tensor
Structure: TypeAlias = tuple[tuple[str, Any], ...]

_LONGEST_TUPLE = 8  # A tensor of up to so many numbers, such as `betas`, is a tuple of them.


class Marker(enum.Enum):
    """Stands in the structure for a value that must never enter a cache key."""

    HOST = enum.auto()
    DEVICE = enum.auto()
    UNTRACEABLE = enum.auto()  # Such as a dictionary, which a wrapper may keep in `defaults`.


class Settings(NamedTuple):
    structure: Structure
    numbers: list[Number]
    places: dict[str, slice]  # Where each option's numbers are.


def read(options: Mapping[str, Any], static: Container[str]) -> Settings:
    found: list[Number] = []
    keep_tensors = bool(options.get("differentiable"))
    structure, places = [], {}
    for name, value in options.items():
        start = len(found)
        part = frozen(value) if name in static else describe(value, found, keep_tensors)
        structure.append((name, part))
        places[name] = slice(start, len(found))
    return Settings(tuple(structure), found, places)


def describe(value: Any, found: list[Number], keep_tensors: bool) -> Any:
    """Returns the structure of one option, and appends its numbers to `found`."""
    if type(value) is float:
        found.append(value)
        return Marker.HOST
    if isinstance(value, Tensor):
        if value.numel() == 1:
            on_host = value.is_cpu and not keep_tensors
            found.append(value.item() if on_host else value)
            return Marker.HOST if on_host else Marker.DEVICE
        if value.ndim != 1 or len(value) > _LONGEST_TUPLE:
            return Marker.UNTRACEABLE
    elif type(value) not in (list, tuple):
        if value is None or isinstance(value, bool | str | torch.dtype):
            return value
        if isinstance(value, numbers.Real):
            return describe(float(value), found, keep_tensors)
        if isinstance(value, np.ndarray | np.generic):
            return describe(value.tolist(), found, keep_tensors)
        if not isinstance(value, Sequence):
            return frozen(value)
    return tuple([describe(item, found, keep_tensors) for item in value])


def symbols(structure: Structure, places: Iterator[int]) -> dict[str, Any]:
    """The options as a rule sees them. Each number is an input that names its place."""

    def symbol(marker: Marker) -> Value:
        level = Level.HOST if marker is Marker.HOST else Level.DEVICE
        return leaf(Op.NUMBER, next(places), Kind.FLOAT, level)

    return {name: _substitute(part, symbol) for name, part in structure}


def fill(structure: Structure, found: Sequence[Number]) -> dict[str, Any]:
    """The inverse of `read`."""
    remaining = iter(found)
    return {name: _substitute(part, lambda _: next(remaining)) for name, part in structure}


def _substitute(part: Any, replace: Callable[[Marker], Any]) -> Any:
    if isinstance(part, tuple):
        return tuple([_substitute(item, replace) for item in part])
    return replace(part) if part is Marker.HOST or part is Marker.DEVICE else part


def frozen(value: Any) -> Any:
    """Returns the structure of a static option, which is its value."""
    if isinstance(value, list | tuple):
        return tuple(map(frozen, value))
    try:
        hash(value)
    except TypeError:
        return Marker.UNTRACEABLE
    return value

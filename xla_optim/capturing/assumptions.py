"""What compiled code rests on and Dynamo does not check: global hooks, methods and autocast."""

import functools
import inspect
import operator
import re
import weakref
from collections.abc import Callable, Iterator
from itertools import repeat
from types import CodeType
from typing import Any

import torch
from torch.nn.modules import module as torch_module

_GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(torch_module).items()
    if re.match("_global_(for|back)ward", name) and isinstance(hooks, dict)
]
_AMBIENT: list[Callable[[], object]] = [
    functools.partial(torch.is_autocast_enabled, "xla"),
    functools.partial(torch.get_autocast_dtype, "xla"),
    *(functools.partial(list, hooks) for hooks in _GLOBAL_HOOKS),
]


class Assumptions:
    """Gathers them during one compile."""

    def __init__(self, is_kept_out: Callable[[CodeType, type | None], bool]) -> None:
        self._is_kept_out = is_kept_out
        self._ambient = [read() for read in _AMBIENT]
        self._methods: dict[tuple[weakref.ref[type], str], weakref.ref[Any]] = {}

    def may_inline(self, code: CodeType, owner: type | None) -> bool:
        for name in (code.co_name, "forward"):
            method = getattr(owner, name, None)
            if owner and inspect.isfunction(method):
                self._methods[weakref.ref(owner), name] = weakref.ref(method)
        return not self._is_kept_out(code, owner)

    def checks(self) -> list[Iterator[bool]]:
        ambient = zip(_AMBIENT, self._ambient, strict=True)
        found: list[Iterator[bool]] = [
            map(operator.eq, _results_of(read), repeat(value)) for read, value in ambient
        ]
        for (owner, name), method in self._methods.items():
            current = map(getattr, _results_of(owner), repeat(name), repeat(False))
            found.append(map(operator.is_, current, _results_of(method)))
        return found


def _results_of(function: Callable[[], Any]) -> Iterator[Any]:
    return iter(function, object())

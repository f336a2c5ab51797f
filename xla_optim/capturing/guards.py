"""The guards that Dynamo lacks: on global hooks, on the methods of classes and on autocast."""

import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterator
from itertools import repeat
from types import CodeType
from typing import Any

import torch

from xla_optim.compat import modules

_SETTINGS: list[Callable[[], object]] = [
    functools.partial(torch.is_autocast_enabled, "xla"),
    functools.partial(torch.get_autocast_dtype, "xla"),
    *(functools.partial(list, hooks) for hooks in modules.GLOBAL_HOOKS),
]


class ExtraGuards:
    """Notes, during one compile, the settings and the methods that the compiled code relies on."""

    def __init__(self, is_kept_out: Callable[[CodeType, type | None], bool]) -> None:
        self._is_kept_out = is_kept_out
        self._settings = [read() for read in _SETTINGS]
        self._methods: dict[tuple[weakref.ref[type], str], weakref.ref[Any]] = {}

    def may_inline(self, code: CodeType, owner: type | None) -> bool:
        for name in (code.co_name, "forward"):
            method = getattr(owner, name, None)
            if owner and inspect.isfunction(method):
                self._methods[weakref.ref(owner), name] = weakref.ref(method)
        return not self._is_kept_out(code, owner)

    def checks(self) -> list[Iterator[bool]]:
        """Endless iterators, whose next items tell whether the compiled code is still valid.

        They run no Python, because a guard swallows exceptions, Ctrl-C among them.
        """
        settings = zip(_SETTINGS, self._settings, strict=True)
        found: list[Iterator[bool]] = [
            map(operator.eq, _results_of(read), repeat(value)) for read, value in settings
        ]
        for (owner, name), method in self._methods.items():
            current = map(getattr, _results_of(owner), repeat(name), repeat(False))
            found.append(map(operator.is_, current, _results_of(method)))
        return found


def _results_of(function: Callable[[], Any]) -> Iterator[Any]:
    return iter(function, object())

"""What compiled code relies on beyond Dynamo's guards: global hooks, autocast and classes."""

import functools
import inspect
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import repeat
from types import MappingProxyType
from typing import Any

import torch

from xla_optim.capturing.modes import AUTOCAST_DEVICES
from xla_optim.compat import modules

_SETTINGS: list[Callable[[], object]] = [
    *(functools.partial(torch.is_autocast_enabled, device) for device in AUTOCAST_DEVICES),
    *(functools.partial(torch.get_autocast_dtype, device) for device in AUTOCAST_DEVICES),
    *(functools.partial(list, hooks) for hooks in modules.GLOBAL_HOOKS),
]
_IMMUTABLE_TYPE = 1 << 8


class ExtraGuards:
    """Notes, during one compile, the settings and the methods that the compiled code relies on."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._answers = [(read, read()) for read in _SETTINGS]
        self._lookups: set[tuple[weakref.ref[type], str]] = set()

    def note_lookup(self, owner: type, name: str) -> None:
        mutable = (base for base in owner.__mro__ if not base.__flags__ & _IMMUTABLE_TYPE)
        self._lookups.update((weakref.ref(base), name) for base in mutable)

    def note_answer(self, question: Callable[[], object]) -> object:
        self._answers.append((question, answer := question()))
        return answer

    def checks(self) -> list[Iterator[bool]]:
        """Endless iterators, whose next items tell whether the compiled code is still valid.

        They run no Python, because a guard swallows exceptions, Ctrl-C among them.
        """
        found: list[Iterator[bool]] = [
            map(operator.eq, _results_of(read), repeat(value)) for read, value in self._answers
        ]
        absent: dict[weakref.ref[type], list[str]] = defaultdict(list)
        for owner, name in self._lookups:
            if name in vars(owner() or object):
                found += _checks_of_entry(owner, name)
            else:
                absent[owner].append(name)
        for owner, names in absent.items():
            keys = map(MappingProxyType.keys, map(vars, _results_of(owner)))
            found.append(map(operator.methodcaller("isdisjoint", names), keys))
        return found


def _checks_of_entry(owner: weakref.ref[type], name: str) -> list[Iterator[bool]]:
    """That a class defines the same method. Dynamo guards the values of other entries."""
    entries = map(vars, _results_of(owner))
    own: Any = vars(owner() or object)
    if not hasattr(own[name], "__get__"):
        return [map(operator.contains, entries, repeat(name))]
    current = map(operator.methodcaller("get", name), entries)
    if not inspect.isfunction(own[name]):
        return [map(operator.is_, current, repeat(own[name]))]
    method = weakref.ref(own[name])  # Its closure may hold a model.
    # A notebook's autoreload gives the same function new code.
    codes = map(getattr, _results_of(method), repeat("__code__"), repeat(None))
    return [
        map(operator.is_, current, _results_of(method)),
        map(operator.is_, codes, repeat(own[name].__code__)),
    ]


def _results_of(function: Callable[[], Any]) -> Iterator[Any]:
    return iter(function, object())

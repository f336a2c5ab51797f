"""Puts other values into the parameters, all of them or none, whenever Ctrl-C comes."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.platforms import by_platform
from xla_optim.backends.protocol import commit_whole
from xla_optim.compat import dtensors

Pairs = list[tuple[Tensor, Tensor]]


@torch.no_grad()
def assign(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """It leaves the values as they are, so it can be repeated after an interrupt."""
    dtensors.drop_gathered_copies(params)
    value_of = dict(zip(map(id, params), values, strict=True))
    for platform, tensors in by_platform(params):
        platform.copy_into(tensors, [value_of[id(x)] for x in tensors])
        with platform.own_programs():
            platform.settle(tensors)


def copies(params: Sequence[Tensor]) -> list[Tensor]:
    _settle(params)
    with torch.inference_mode(False), torch.no_grad():
        made = {id(x): platform.duplicate(x) for platform, own in by_platform(params) for x in own}
    return [made[id(param)] for param in params]


class _Exit:
    """An `__exit__` that also takes effect if Ctrl-C ends it before its first line.

    Only the `with` statement holds the bound method, and drops it as soon as it has called it.
    """

    def __get__(self, swap: "Swap | None", owner: type | None = None) -> Callable[..., None]:
        if swap is None:
            return Swap.leave
        bound = functools.partial(Swap.leave, swap)
        if swap not in _open:
            swap.backstop = weakref.finalize(bound, swap.leave)
        return bound


class Swap(contextlib.ContextDecorator):
    """A block in which some parameters hold other values, and no optimizer may step `reserved`."""

    def __init__(self, choose: Callable[[], Pairs], reserved: Sequence[Tensor]) -> None:
        self._choose, self._reserved, self.ids = choose, reserved, set(map(id, reserved))
        self.backstop: weakref.finalize[Any, Any] | None = None
        self._params: list[Tensor] = []
        self._originals: list[Tensor] = []

    def _recreate_cm(self) -> "Swap":
        """For each call of a function that it decorates."""
        return Swap(self._choose, self._reserved)

    def __enter__(self) -> None:
        if self in _open:
            raise RuntimeError("This averaged() block is already open. Call averaged() again.")
        pairs = self._choose()
        self._params = [param for param, _ in pairs]
        self._originals = copies(self._params)
        try:
            _open.add(self)
            assign(self._params, [value for _, value in pairs])
        except BaseException:
            self.leave()
            raise

    __exit__ = _Exit()

    def leave(self, *_: Any) -> None:
        commit_whole(self._restore)

    def _restore(self) -> None:
        if self in _open:
            _settle(self._params)
            assign(self._params, self._originals)
            _open.remove(self)
        self._originals = []
        if self.backstop:
            self.backstop.detach()


_open: set[Swap] = set()


def is_reserved(params: Sequence[Tensor]) -> bool:
    """Whether any is in an open `averaged()` block, of whichever optimizer."""
    return any(not swap.ids.isdisjoint(map(id, params)) for swap in list(_open))


def _settle(params: Sequence[Tensor]) -> None:
    """Keeps the copies out of the training graph, which would compile again."""
    for platform, tensors in by_platform(params):
        platform.settle(tensors)

"""Puts other values into the parameters for a while."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from xla_optim.backends.platforms import by_platform, platform_of


@torch.no_grad()
def assign(params: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for param, value in zip(params, values, strict=True):
        param.copy_(platform_of(param.device).duplicate(value.to(param.device)))
    for platform, tensors in by_platform(params):
        with platform.own_programs():
            platform.settle(tensors)


def copies(params: Sequence[Tensor]) -> list[Tensor]:
    _settle(params)
    with torch.inference_mode(False):
        return [platform_of(param.device).duplicate(param.detach()) for param in params]


# By id, the parameters of each open `averaged()` block, whichever optimizers they belong to.
_reserved: list[set[int]] = []


@contextlib.contextmanager
def reserved(params: Iterable[Tensor]) -> Iterator[None]:
    _reserved.append(ids := set(map(id, params)))
    try:
        yield
    finally:
        _reserved.remove(ids)


def is_reserved(params: Sequence[Tensor]) -> bool:
    return any(not ids.isdisjoint(map(id, params)) for ids in _reserved)


@contextlib.contextmanager
def swapped(params: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    originals = copies(params)
    try:
        assign(params, values)
        yield
    finally:
        _settle(params)
        assign(params, originals)


def _settle(params: Sequence[Tensor]) -> None:
    """Keeps the copies out of the training graph, which would compile again."""
    for platform, tensors in by_platform(params):
        platform.settle(tensors)

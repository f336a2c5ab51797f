"""The thread's settings that decide what an operation traces."""

import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Modes(NamedTuple):
    grad: bool
    autocast: bool
    autocast_dtype: torch.dtype
    autocast_cache: bool

    @classmethod
    def current(cls) -> "Modes":
        return cls(
            torch.is_grad_enabled(),
            torch.is_autocast_enabled("xla"),
            torch.get_autocast_dtype("xla"),
            torch.is_autocast_cache_enabled(),
        )

    def set(self) -> None:
        torch.set_grad_enabled(self.grad)
        torch.set_autocast_enabled("xla", self.autocast)
        torch.set_autocast_dtype("xla", self.autocast_dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        before = Modes.current()
        with restored_on_error():
            self.set()
            # As inside a `with torch.autocast`, so that an inner one leaves the cache alone.
            torch.autocast_increment_nesting()
            yield
            if torch.autocast_decrement_nesting() == 0:
                torch.clear_autocast_cache()
            before.set()


@contextlib.contextmanager
def restored_on_error() -> Iterator[None]:
    """In Dynamo's graphs a `with` block is two plain calls, so an exception skips its exit."""
    before, depth = Modes.current(), _autocast_depth()
    try:
        yield
    except BaseException:
        before.set()
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        raise


def _autocast_depth() -> int:
    """`map` makes both calls with no Python between, where Ctrl-C could leave the depth raised."""
    there_and_back = (torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
    _, depth = map(operator.methodcaller("__call__"), there_and_back)
    return int(depth)

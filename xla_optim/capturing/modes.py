"""The thread's settings that decide what an operation traces."""

import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from xla_optim.capturing.obstacles import Reason, Refused
from xla_optim.compat import autograd

# Tensors on XLA:CUDA follow CUDA's autocast.
AUTOCAST_DEVICES = ("xla", "cuda", "cpu")


class Modes(NamedTuple):
    grad: bool
    autocast: tuple[bool, ...]
    autocast_dtypes: tuple[torch.dtype, ...]
    autocast_cache: bool
    # They are not set, but compared: they show any mode that the other fields lack.
    dispatch_keys: str

    @classmethod
    def current(cls) -> "Modes":
        return cls(
            torch.is_grad_enabled(),
            tuple(map(torch.is_autocast_enabled, AUTOCAST_DEVICES)),
            tuple(map(torch.get_autocast_dtype, AUTOCAST_DEVICES)),
            torch.is_autocast_cache_enabled(),
            autograd.dispatch_keys(),
        )

    def set(self) -> None:
        torch.set_grad_enabled(self.grad)
        settings = zip(AUTOCAST_DEVICES, self.autocast, self.autocast_dtypes, strict=True)
        for device, is_enabled, dtype in settings:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)

    @contextlib.contextmanager
    def reproduced(self) -> Iterator[None]:
        """For a recording's thread, which starts with no modes at all."""
        with self.applied():
            if Modes.current() != self:
                raise Refused(Reason.OTHER_SURROUNDINGS)
            yield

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

"""`torch.xla`, through which torch saves and restores the generator of an XLA device."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xla_optim import patches
from xla_optim.compat import xla_random, xla_runtime

_initialized = True  # torch asks before it saves a generator's state.


@functools.cache
def install() -> None:
    if not hasattr(torch, "xla"):
        patches.apply(patches.Patch.XLA_DEVICE_MODULE, torch, "xla", sys.modules[__name__])


def is_available() -> bool:
    return xla_runtime.is_imported()


@contextlib.contextmanager
def device(_: Any) -> Iterator[None]:
    """A thread has only one XLA device."""
    yield


def get_rng_state(_: Any = None) -> Tensor:
    seed = xla_random.running_seed(xla_runtime.default_device())
    return xla_random.as_tensor(seed)


def set_rng_state(state: Tensor, _: Any = None) -> None:
    xla_random.move_to(xla_runtime.default_device(), xla_random.from_tensor(state))

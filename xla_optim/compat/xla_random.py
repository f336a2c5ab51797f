"""Moves torch_xla's random generator on without tracing a draw.

The generator has two seeds. Each draw advances the running seed, and each sync derives both from
the base seed. The bindings can only set the two together, so the true base is kept here meanwhile,
and put back just before the next sync.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from xla_optim import patches
from xla_optim.compat import xla_runtime
from xla_optim.compat.xla_runtime import bindings

_MULTIPLIER, _INCREMENT, _MODULUS = 214013, 2531011, 2**64
_MAX_DRAWS = 10**6

_real_bases: dict[str, int] = {}  # By device, while torch_xla holds another.


def running_seed(device: torch.device) -> int:
    return int(bindings()._xla_get_rng_seed(str(device)))


def move_to(device: torch.device, seed: int) -> None:
    """Sets the running seed, and leaves what the next sync does as it was."""
    name, set_seeds = str(device), wrap_seed_bindings()
    if name not in _real_bases:
        bindings()._get_base_seed_as_tensor(name)  # This rewinds the running seed to the base.
        _real_bases[name] = running_seed(device)
    set_seeds(seed, name)


def make_running_seed_the_base(device: torch.device) -> None:
    bindings()._xla_set_rng_seed(running_seed(device), str(device))


def seed_tensor(device: torch.device) -> Tensor:
    """The running seed on the device. The next draws are computed from this very tensor."""
    move_to(device, running_seed(device))
    tensor: Tensor = bindings()._get_base_seed_as_tensor(str(device))
    return tensor


@contextlib.contextmanager
def fork_rng(device: torch.device) -> Iterator[None]:
    """Puts the generator back afterwards, as `torch.random.fork_rng` does."""
    before = running_seed(device)
    try:
        move_to(device, before)
        yield
    finally:
        move_to(device, before)


def as_tensor(seed: int) -> Tensor:
    """On the CPU, with the bits that torch_xla would upload."""
    return torch.tensor(seed - _MODULUS * (seed >= _MODULUS // 2), dtype=torch.int64, device="cpu")


def from_tensor(seed: Tensor) -> int:
    return int(seed) % _MODULUS


def draws_between(first: int, last: int) -> int:
    for draws in range(_MAX_DRAWS):
        if first == last:
            return draws
        first = after_draws(first, 1)
    raise RuntimeError("the random generator was seeded again")


def after_draws(seed: int, draws: int) -> int:
    multiplier, increment = _jump(draws)
    return (multiplier * seed + increment) % _MODULUS


@functools.cache
def _jump(draws: int) -> tuple[int, int]:
    power = pow(_MULTIPLIER, draws, _MODULUS * (_MULTIPLIER - 1))
    return power, _INCREMENT * ((power - 1) // (_MULTIPLIER - 1))


@functools.cache
def wrap_seed_bindings() -> Any:
    """Wraps the two bindings that change the base seed. Returns the bare one that sets it."""
    set_seeds, sync = bindings()._xla_set_rng_seed, bindings()._xla_step_marker

    def set_and_forget_base(seed: int, device: str = "") -> None:
        _real_bases.pop(_full_name(device), None)
        set_seeds(seed, device)

    def sync_from_true_base(device: str = "", *args: Any, **kwargs: Any) -> None:
        if _real_bases and (base := _real_bases.pop(_full_name(device), None)) is not None:
            set_seeds(base, device)
        sync(device, *args, **kwargs)

    wrappers = {"_xla_set_rng_seed": set_and_forget_base, "_xla_step_marker": sync_from_true_base}
    for name, wrapper in wrappers.items():
        patches.apply(patches.Patch.SEEDS, bindings(), name, torch.compiler.disable(wrapper))
    return set_seeds


def launch(device: torch.device) -> None:
    """Launches what is pending, and leaves the generator as if there had been no sync."""
    running = running_seed(device)
    move_to(device, running)
    base = _real_bases[str(device)]
    try:
        xla_runtime.sync(device)
    finally:
        _real_bases[str(device)] = base
        move_to(device, running)


def _full_name(device: str) -> str:
    return device if ":" in device else str(xla_runtime.default_device())

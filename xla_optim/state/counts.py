"""Scalar state. It is float32 as in torch, until a count would stop counting."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Step
from xla_optim.backends.platforms import by_platform, platform_of
from xla_optim.backends.scalars import FLOAT32_COUNTS_TO
from xla_optim.ir.graph import Kind

# Counts on a device are looked at this often, and widened once they are halfway to the limit.
STEPS_BETWEEN_AUDITS = FLOAT32_COUNTS_TO // 4


def dtype_for(
    values: Sequence[float], *, is_counter: bool, device: torch.device | None
) -> torch.dtype:
    """`device` is None for scalars that the host computes."""
    ordinary = torch.float64 if torch.get_default_dtype() is torch.float64 else torch.float32
    if not is_counter:
        return ordinary
    if device is None:
        return torch.float64 if max(values) >= FLOAT32_COUNTS_TO else ordinary
    is_large = max(values) >= FLOAT32_COUNTS_TO // 2
    return torch.int64 if is_large or platform_of(device).needs_integer_counts() else ordinary


def is_on_a_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


def read(entries: Sequence[Any]) -> list[Any]:
    """Scalars as Python numbers, fetched in bulk. None stays None."""
    if all(type(x) is Tensor and x.is_cpu for x in entries):
        return list(map(float, map(Tensor.item, entries)))
    fetched: dict[int, Tensor] = {}
    for platform, some in by_platform(filter(is_on_a_device, entries)):
        fetched.update(zip(map(id, some), platform.fetch(some), strict=True))
    found = (fetched.get(id(entry), entry) for entry in entries)
    return [x if x is None else float(x.item() if isinstance(x, Tensor) else x) for x in found]


def widen_on_device(batches: Sequence[Batch], step: Step) -> None:
    """Hands large float32 counts back as numbers, which the next step places anew."""
    for batch in batches:
        for key, node in batch.program.scalars.items():
            if not (batch.program.scalars_on_device and node.kind is Kind.INT):
                continue
            states = [step.states[position] for position in batch.positions]
            narrow = [state for state in states if state[key].dtype is torch.float32]
            values = read([state[key] for state in narrow])
            if max(values, default=0) >= FLOAT32_COUNTS_TO // 2:
                for state, value in zip(narrow, values, strict=True):
                    state[key] = value


def bring_home(state: Mapping[Any, Any]) -> None:
    """Puts an unpickled optimizer's counts on the host, from where a step packs them again.

    Unpickled on XLA, equal numbers share one buffer. Release 0.1.0 kept them as int32.
    """
    found = [
        (entries, key)
        for entries in state.values()
        if isinstance(entries, dict)
        for key in ("step", "rounding_step")
        if isinstance(x := entries.get(key), Tensor)
        and (x.dtype is torch.int32 or not platform_of(x.device).shares_checkpoints)
    ]
    values = read([entries[key] for entries, key in found])
    for (entries, key), value in zip(found, values, strict=True):
        dtype = dtype_for([value], is_counter=True, device=None)
        entries[key] = torch.tensor(value, dtype=dtype, device="cpu")

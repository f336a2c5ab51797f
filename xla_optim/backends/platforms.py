"""Finds the platform of a device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from xla_optim.backends.opaque import OpaquePlatform
from xla_optim.backends.platform import Platform
from xla_optim.backends.xla.platform import XlaPlatform

_TORCH, _XLA, _OPAQUE = Platform(), XlaPlatform(), OpaquePlatform()
PLATFORMS = (_TORCH, _XLA, _OPAQUE)
_BY_TYPE = {"cpu": _TORCH, "cuda": _TORCH, "meta": _TORCH, "xla": _XLA}


def platform_of(device: torch.device) -> Platform:
    return _BY_TYPE.get(device.type, _OPAQUE)


def by_platform(tensors: Iterable[Tensor]) -> Iterator[tuple[Platform, list[Tensor]]]:
    found: dict[Platform, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        found[platform_of(tensor.device)].append(tensor)
    return iter(found.items())


def lead_device(devices: Iterable[torch.device]) -> torch.device:
    """Where the numbers for a whole step are computed."""
    return max(devices, key=lambda device: (platform_of(device).rank, device.type != "cpu"))

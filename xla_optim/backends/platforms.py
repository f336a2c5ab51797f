"""Finds the platform of a device."""

import functools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from xla_optim.backends.platform import Platform, Span
from xla_optim.backends.xla.platform import XlaPlatform
from xla_optim.compat.tensors import bytes_spanned, storage_id


class OpaquePlatform(Platform):
    """Devices such as TorchTPU's, where `data_ptr()` may be a handle that every op replaces.

    A tensor's storage and its offset in it both outlast an update, so they serve as its address.
    """

    address = staticmethod(lambda tensor: storage_id(tensor) << 64 | tensor.storage_offset())

    def span(self, tensor: Tensor) -> Span:
        return storage_id(tensor), *bytes_spanned(tensor)


_TORCH, _XLA, _OPAQUE = Platform(), XlaPlatform(), OpaquePlatform()
_device_of = operator.attrgetter("device")
_type_of = functools.cache(operator.attrgetter("type"))  # torch makes the text anew each time.
PLATFORMS = (_TORCH, _XLA, _OPAQUE)
_BY_TYPE = {"cpu": _TORCH, "cuda": _TORCH, "meta": _TORCH, "xla": _XLA}


def platform_of(device: torch.device) -> Platform:
    return _BY_TYPE.get(_type_of(device), _OPAQUE)


def by_platform(tensors: Iterable[Tensor]) -> Iterator[tuple[Platform, list[Tensor]]]:
    tensors = list(tensors)
    platforms = {device: platform_of(device) for device in set(map(_device_of, tensors))}
    if len(distinct := set(platforms.values())) < 2:
        return iter([(platform, tensors) for platform in distinct])
    found: dict[Platform, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        found[platforms[tensor.device]].append(tensor)
    return iter(found.items())


def lead_device(devices: Iterable[torch.device]) -> torch.device:
    """Where the numbers for a whole step are computed."""
    return max(devices, key=lambda device: (platform_of(device).rank, device.type != "cpu"))

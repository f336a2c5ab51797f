"""Devices such as TorchTPU's, where `data_ptr()` may be a handle that every op replaces."""

from torch import Tensor

from xla_optim.backends.platform import Platform, Span
from xla_optim.compat.tensors import bytes_spanned, storage_id


def _place_in_storage(tensor: Tensor) -> int:
    """One number for the storage and the offset in it, both of which outlast an update."""
    return storage_id(tensor) << 64 | int(tensor.storage_offset())


class OpaquePlatform(Platform):
    address = staticmethod(_place_in_storage)

    def span(self, tensor: Tensor) -> Span:
        return storage_id(tensor), *bytes_spanned(tensor)

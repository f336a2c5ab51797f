"""Small questions about, and views of, torch tensors."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor

# torch's type stubs lack this attribute, which is several times cheaper than `device.type`.
is_xla: Callable[[Tensor], bool] = operator.attrgetter("is_xla")


def is_plain(tensor: Tensor) -> bool:
    """False for subclasses such as DTensor, whose memory is not ours to address."""
    kind = type(tensor)
    if kind is Tensor:
        return True
    ordinary = torch.nn.Parameter
    return (
        kind.__torch_dispatch__ is ordinary.__torch_dispatch__
        and kind.__torch_function__ is ordinary.__torch_function__
    )


# Equal for tensors that share memory, also on XLA, which has no addresses.
storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def has_data(entry: object) -> bool:
    """Whether it is a number, or a tensor whose value can be read."""
    if isinstance(entry, Tensor):
        return not (entry.is_meta or isinstance(entry, torch._subclasses.FakeTensor))
    return entry is not None


def as_real(tensor: Tensor) -> Tensor:
    """As in torch.optim, a complex number is updated as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def element_index(like: Tensor, first: int) -> Tensor:
    if is_plain(like):
        return torch.arange(first, first + like.numel(), device=like.device).view(like.shape).int()
    # Built from the tensor itself, so that a subclass lays it out as it does its own data.
    ones = torch.ones_like(like, dtype=torch.int32)
    index = torch.zeros_like(ones)
    for dim, size in enumerate(like.shape):
        index = index * size + ones.cumsum(dim, dtype=torch.int32) - 1
    return index + first

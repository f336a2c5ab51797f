"""Small questions about, and views of, torch tensors."""

import collections
import ctypes
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# torch's type stubs lack this attribute, which is several times cheaper than `device.type`.
is_xla: Callable[[Tensor], bool] = operator.attrgetter("is_xla")


def call_each(function: Callable[..., object], *columns: Iterable[Any]) -> None:
    """A loop that runs in C, which is measurable over hundreds of tensors."""
    collections.deque(map(function, *columns), maxlen=0)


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


def bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    """Where a strided tensor starts and ends in its storage."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize


def are_contiguous_memory(tensors: Sequence[Tensor]) -> bool:
    """Whether each is an ordinary CPU or CUDA tensor whose `nbytes` follow its address."""
    return (
        set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}
        and set(map(_layout_of, tensors)) <= {torch.strided}
        and all(map(operator.or_, map(_is_cpu, tensors), map(_is_cuda, tensors)))
        and not any(map(Tensor._is_zerotensor, tensors))
        and all(map(Tensor.is_contiguous, tensors))
    )


def surely_have_memory(tensors: Sequence[Tensor]) -> bool:
    """Rules out `lacks_memory` for most lists at once, in loops that run in C."""
    if not are_contiguous_memory(tensors) or any(map(Tensor.storage_offset, tensors)):
        return False
    sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    return all(map(operator.ge, sizes, map(nbytes_of, tensors)))


_layout_of, _is_cpu, _is_cuda, nbytes_of = map(
    operator.attrgetter, ("layout", "is_cpu", "is_cuda", "nbytes")
)


def lacks_memory(tensor: Tensor) -> bool:
    """Whether a CPU or CUDA tensor reaches beyond its storage, as after `resize_(0)` on that."""
    if not ((tensor.is_cpu or tensor.is_cuda) and is_plain(tensor)):
        return False
    if tensor.layout is not torch.strided or tensor._is_zerotensor():
        return False
    return tensor.untyped_storage().nbytes() < bytes_spanned(tensor)[1] and tensor.numel() > 0


def have_equal_bytes(a: Tensor, b: Tensor) -> bool:
    """For CPU tensors of one shape and dtype. `torch.equal` takes several times as long."""
    is_flat = a.is_contiguous() and b.is_contiguous()
    return is_flat and not _memcmp(a.data_ptr(), b.data_ptr(), a.nbytes)


_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def listed_indices(sparse: Tensor) -> Tensor:
    """Repeats included. The public `indices()` needs a coalesced tensor, which takes a sort."""
    return sparse._indices()


def private_use_name() -> str:
    """The device type of torch's PrivateUse1 back end, such as "tpu" under TorchTPU."""
    return torch._C._get_privateuse1_backend_name()


def has_own_kernel(op: str, device: torch.device) -> bool:
    """Whether the device's back end, torch's or a vendor's, has registered one for an ATen op."""
    private: Any = torch._C
    kind = "privateuseone" if device.type == private_use_name() else device.type
    key = private._dispatch_key_for_device(kind)
    return key != "Meta" and bool(private._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key))


def has_data(entry: object) -> bool:
    """Whether it is a number, or a tensor whose value can be read."""
    if isinstance(entry, Tensor):
        return not (entry.is_meta or isinstance(entry, torch._subclasses.FakeTensor))
    return entry is not None


def as_real(tensor: Tensor) -> Tensor:
    """As in torch.optim, a complex number is updated as two real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def element_index(like: Tensor, first: int | Tensor) -> Tensor:
    if isinstance(first, Tensor):
        return first
    if is_plain(like):
        return torch.arange(first, first + like.numel(), device=like.device).view(like.shape).int()
    # Built from the tensor itself, so that a subclass lays it out as it does its own data.
    ones = torch.ones_like(like, dtype=torch.int32)
    index = torch.zeros_like(ones)
    for dim, size in enumerate(like.shape):
        index = index * size + ones.cumsum(dim, dtype=torch.int32) - 1
    return index + first


def walk_together(param: Tensor, grad: Tensor | None, state: Sequence[Tensor]) -> bool:
    """Whether they all fill their memory without gaps, in the same order."""
    if is_xla(param):
        return False
    if grad is not None and (_form(grad) != _form(param) or not _is_in_memory(grad)):
        return False
    # State on another device, or sparse, is about to be replaced by a copy with the same strides.
    others = [x for x in (grad, *state) if x is not None and x.layout is torch.strided]
    if any(x.is_neg() or x.is_conj() for x in state):
        return False
    if param.is_contiguous():
        return all(x.is_contiguous() for x in others)
    order = sorted(range(param.ndim), key=param.stride, reverse=True)
    alike = [x for x in (param, *others) if x.shape == param.shape]
    return all(x.detach().permute(order).is_contiguous() for x in alike)


def _is_in_memory(grad: Tensor) -> bool:
    """Autograd can produce zeros without storage, and negations that exist only as a flag."""
    return grad.layout is torch.strided and not (grad._is_zerotensor() or grad.is_neg())


def _form(tensor: Tensor) -> tuple[torch.Size, bool, torch.device]:
    return tensor.shape, tensor.is_complex(), tensor.device


class Layouts:
    """Remembers the class, dtype, device, shape, strides and flags of tensors, and holds none.

    It uses dynamo's guards, which check all of that in the time that Python takes to read a shape.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        # A guard fails if it meets one tensor twice, so in that case each tensor gets its own.
        self._has_repeats = len(set(map(id, tensors))) < len(tensors)
        guards: Any = torch._C._dynamo.guards
        self._guards = [
            guards.TensorGuards(*part, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            for part in self._split(tensors)
        ]

    def match(self, tensors: list[Tensor]) -> bool:
        if not self._has_repeats:
            return bool(self._guards[0].check(*tensors))
        pairs = zip(self._guards, self._split(tensors), strict=True)
        return all(guard.check(*part) for guard, part in pairs)

    def _split(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        return [[tensor] for tensor in tensors] if self._has_repeats else [tensors]

"""What the back ends that walk raw memory have in common."""

from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor

from xla_optim.backends.runner import Grads, NativeRunner
from xla_optim.batch import Batch

# Read on every step, one `map` for each: a loop in Python would cost a tenth of a small step.
_Facts = tuple[Callable[[Tensor], object], ...]
_PARAM_FACTS: _Facts = (attrgetter("shape"), Tensor.stride, attrgetter("dtype"))
_GRAD_FACTS: _Facts = (
    *_PARAM_FACTS,
    *(attrgetter("device"), type, Tensor._is_zerotensor, Tensor.is_neg),
)
_MEMORY_FACTS: _Facts = (Tensor.data_ptr, attrgetter("nbytes"))
_layout = attrgetter("layout")


def is_dense_pair(param: Tensor, grad: Tensor | None) -> bool:
    """Whether the two fill their memory without gaps, in the same order."""
    if grad is not None and (_form(grad) != _form(param) or not _is_in_memory(grad)):
        return False
    if param.is_contiguous():
        return grad is None or grad.is_contiguous()
    order = sorted(range(param.ndim), key=param.stride, reverse=True)
    return all(t.detach().permute(order).is_contiguous() for t in (param, grad) if t is not None)


def _is_in_memory(grad: Tensor) -> bool:
    """Autograd can produce zeros without storage, and negations that exist only as a flag."""
    return grad.layout is torch.strided and not (grad._is_zerotensor() or grad.is_neg())


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class FusedRunner(NativeRunner):
    def __init__(self, batch: Batch, grads: Grads) -> None:
        self._written = [tensor for member in batch.members for tensor in batch.tensors(member)]
        super().__init__(batch, grads)

    def _describe(self, grads: list[Tensor]) -> list[object]:
        """Everything that the kernel takes on trust."""
        if set(map(_layout, grads)) != {torch.strided}:
            return []
        asked = ((grads, _GRAD_FACTS), (self._params, _PARAM_FACTS), (self._written, _MEMORY_FACTS))
        return [list(map(fact, tensors)) for tensors, facts in asked for fact in facts]

    def _mark_written(self) -> None:
        torch.autograd.graph.increment_version(self._written)

"""What the back ends that walk raw memory have in common."""

import torch
from torch import Tensor

from xla_optim.backends.runner import Grads, NativeRunner
from xla_optim.batch import Batch


def is_dense_pair(param: Tensor, grad: Tensor | None) -> bool:
    """Whether the two fill their memory without gaps, in the same order."""
    if grad is not None and (grad.shape, grad.dtype, grad.device) != _form(param):
        return False
    if param.is_contiguous():
        return grad is None or grad.is_contiguous()
    order = sorted(range(param.ndim), key=param.stride, reverse=True)
    return all(t.detach().permute(order).is_contiguous() for t in (param, grad) if t is not None)


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class FusedRunner(NativeRunner):
    def __init__(self, batch: Batch, grads: Grads) -> None:
        self._written = [tensor for member in batch.members for tensor in batch.tensors(member)]
        super().__init__(batch, grads)

    def _describe(self, grads: list[Tensor]) -> list[object]:
        """Everything that the kernel takes on trust."""
        if any(grad.layout is not torch.strided for grad in grads):
            return []
        forms = [(t.shape, t.stride(), t.dtype, t.device) for t in (*self._params, *grads)]
        return [forms, list(map(Tensor.data_ptr, self._written))]

    def _mark_written(self) -> None:
        torch.autograd.graph.increment_version(self._written)

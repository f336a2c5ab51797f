"""What the back ends that walk raw memory have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.runner import NativeRunner
from xla_optim.batch import Batch, Step
from xla_optim.graph import Node


def walk_together(param: Tensor, grad: Tensor | None, state: Sequence[Tensor]) -> bool:
    """Whether they all fill their memory without gaps, in the same order."""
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


def _form(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class Layouts:
    """Remembers the class, dtype, device, shape, strides and flags of tensors, and holds none.

    It uses dynamo's guards, which check all of that in the time that Python takes to read a shape.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        # A guard fails if it meets one tensor twice.
        self._parts = len(tensors) if len(set(map(id, tensors))) < len(tensors) else 1
        guards: Any = torch._C._dynamo.guards
        self._guards = [
            guards.TensorGuards(*part, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            for part in self._split(tensors)
        ]

    def match(self, tensors: list[Tensor]) -> bool:
        pairs = zip(self._guards, self._split(tensors), strict=True)
        return all(guard.check(*part) for guard, part in pairs)

    def _split(self, tensors: list[Tensor]) -> list[list[Tensor]]:
        return [tensors] if self._parts == 1 else [[tensor] for tensor in tensors]


class FusedRunner(NativeRunner):
    def __init__(self, batch: Batch, step: Step, wanted: Sequence[Node] | None = None) -> None:
        super().__init__(batch, step, wanted)
        self._layouts = Layouts(self._written(step)), Layouts(step.grads(batch))

    def fits(self, step: Step) -> bool:
        """Checks everything that the kernel takes on trust."""
        written = self._written(step)
        return (
            self._scalars.fits(step)
            and self._layouts[0].match(written)
            and self._layouts[1].match(step.grads(self._batch))
            and [list(map(Tensor.data_ptr, written))] == self._expected
        )

    def _describe(self, step: Step) -> list[object]:
        return [list(map(Tensor.data_ptr, self._written(step)))]

    def _mark_written(self, step: Step) -> None:
        grads = step.grads(self._batch) if self._program.new_grad else []
        torch.autograd.graph.increment_version([*self._written(step), *grads])

"""What every back end offers the step."""

import abc
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from xla_optim.batch import Batch
from xla_optim.tracing.settings import Number

Grads: TypeAlias = Sequence[Any]  # By `Member.position`; None where there is no gradient.
Numbers: TypeAlias = Sequence[Sequence[Number]]  # By `Batch.group`.


class Runner(abc.ABC):
    """Updates a fixed set of parameters, step after step."""

    differentiable = False

    @abc.abstractmethod
    def fits(self, grads: Grads) -> bool:
        """False if a tensor has changed under it, as `model.half()` or `p.data = x` does."""

    @abc.abstractmethod
    def run(self, grads: Grads, numbers: Numbers) -> None: ...


class NativeRunner(Runner):
    """Runs one batch with torch's own tensors."""

    def __init__(self, batch: Batch, grads: Grads) -> None:
        self._batch, self._program = batch, batch.program
        self.differentiable = bool(batch.program.options.get("differentiable"))
        self._params = [member.param for member in batch.members]
        self._positions = [member.position for member in batch.members]
        self._targets = [batch.tensors(member) for member in batch.members]
        self._expected = self._describe(self._own(grads))

    def fits(self, grads: Grads) -> bool:
        return self._describe(self._own(grads)) == self._expected

    def _own(self, grads: Grads) -> list[Tensor]:
        return [grads[position] for position in self._positions]

    def _describe(self, grads: list[Tensor]) -> list[object]:
        return [
            (param.shape, param.dtype, param.device, grad.layout)
            for param, grad in zip(self._params, grads, strict=True)
        ]

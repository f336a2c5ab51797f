"""What every back end offers the step."""

import abc
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim.backends.scalars import ScalarStage
from xla_optim.batch import Batch, Step
from xla_optim.graph import Node
from xla_optim.tensors import is_plain, storage_id

_form = operator.attrgetter("shape", "dtype", "device", "layout")


class Runner(abc.ABC):
    """Updates a fixed set of parameters, step after step."""

    differentiable = False

    @abc.abstractmethod
    def fits(self, step: Step) -> bool:
        """False if a tensor has changed under it, as `model.half()` or `p.data = x` does."""

    @abc.abstractmethod
    def run(self, step: Step) -> None: ...


class NativeRunner(Runner):
    """Runs one batch with torch's own tensors."""

    def __init__(self, batch: Batch, step: Step, wanted: Sequence[Node] | None = None) -> None:
        self._batch, self._program = batch, batch.program
        coefficients = batch.program.coefficients if wanted is None else wanted
        self._scalars = ScalarStage(batch, step, coefficients)
        self.differentiable = bool(batch.program.options.get("differentiable"))
        self._params = [member.param for member in batch.members]
        # Whatever moves may now share memory, which only planning finds.
        plain = all(is_plain(x) and x.layout is torch.strided for x in self._written(step))
        self._address = (
            (storage_id if batch.device.type == "xla" else Tensor.data_ptr) if plain else id
        )
        self._expected = self._describe(step)

    def fits(self, step: Step) -> bool:
        return self._scalars.fits(step) and self._describe(step) == self._expected

    def _columns(self, step: Step) -> list[list[Tensor]]:
        """The parameters, then each of their state tensors."""
        return [self._params, *(step.entries(self._batch, key) for key in self._program.tensors)]

    def _written(self, step: Step) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self._columns(step)))

    def _describe(self, step: Step) -> list[object]:
        written = self._written(step)
        forms = list(map(_form, [*written, *step.grads(self._batch)]))
        return [forms, list(map(self._address, written))]

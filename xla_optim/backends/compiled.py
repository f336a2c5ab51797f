"""Under torch.compile: the scalar part runs eagerly, and the tensor part is one dynamo graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from xla_optim.backends import tensor
from xla_optim.backends.listing import Listing, listing
from xla_optim.batch import Step
from xla_optim.graph import Kind
from xla_optim.tracing.evaluate import torch_dtype


class Work(NamedTuple):
    """One batch's tensor part. Every number that can change is in `table`, so none is guarded."""

    code: Listing
    dtype: torch.dtype
    kinds: tuple[Kind, ...]
    targets: list[list[Tensor]]
    grads: list[Tensor]
    first_indices: list[int | None]
    table: Tensor


class CompiledRunner(tensor.TensorRunner):
    def defer(self, step: Step) -> Work:
        program = self._program
        values = self._scalars.evaluate(step)
        work = Work(
            listing(program, (), merge=False),
            program.dtype,
            tuple(node.kind for node in program.coefficients),
            list(map(list, zip(*self._columns(step), strict=True))),
            step.grads(self._batch),
            [m.first_index if program.uses_index else None for m in self._batch.members],
            self._scalars.table(values),
        )
        self._scalars.commit(step, values)
        return work


def finish(works: list[Work]) -> None:
    """The function that dynamo traces."""
    with torch.no_grad():
        for work in works:
            for place, targets in enumerate(work.targets):
                coefficients = [
                    work.table[place, column].to(torch_dtype(kind, work.dtype))
                    for column, kind in enumerate(work.kinds)
                ]
                grad, first_index = work.grads[place], work.first_indices[place]
                tensor.update(work.code, work.dtype, targets, grad, first_index, coefficients)

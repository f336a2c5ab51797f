"""Under torch.compile: the scalar part runs eagerly, and the tensor part is one dynamo graph."""

from typing import NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.batch import Operands
from xla_optim.backends.eager.listing import Listing, compute, listing
from xla_optim.backends.native import NativeRunner
from xla_optim.backends.scalars import Values
from xla_optim.compat.tensors import as_real
from xla_optim.ir.interpreter import torch_dtype


class Work(NamedTuple):
    """One batch's tensor part. Every number that can change is in `table`, so none is guarded."""

    code: Listing
    dtype: torch.dtype
    coefficient_dtypes: tuple[torch.dtype, ...]
    targets: list[list[Tensor]]
    grads: list[Tensor]
    first_indices: list[int | None]
    table: Tensor


class CompiledRunner(NativeRunner):
    def _launch(self, operands: Operands, values: Values) -> Work:
        program, phase = self._program, self._program.update
        return Work(
            listing(program, phase, (), merge=False),
            program.dtype,
            tuple(torch_dtype(node.kind, program.dtype) for node in phase.coefficients),
            list(map(list, zip(*self._columns(operands), strict=True))),
            operands.grads,
            [m.first_index if phase.uses_index else None for m in self._batch.members],
            self._scalars.table(values),
        )


def finish(works: list[Work]) -> None:
    """The function that dynamo traces."""
    with torch.no_grad():
        for work in works:
            for place, targets in enumerate(work.targets):
                coefficients = [
                    work.table[place, column].to(dtype)
                    for column, dtype in enumerate(work.coefficient_dtypes)
                ]
                grad, first_index = work.grads[place], work.first_indices[place]
                inputs = [targets[0], grad, *targets[1:]]
                results = compute(work.code, work.dtype, inputs, first_index, coefficients)
                # Dynamo takes any `strict` for True.
                for target, result in zip([*targets, grad][: len(results)], results, strict=True):
                    as_real(target).copy_(result)

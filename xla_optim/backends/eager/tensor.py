"""One parameter at a time with plain torch ops: right for any device, subclass or autograd mode."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Operands, Step
from xla_optim.backends.eager.listing import Listing, Merged, compute, listing, outputs_for_member
from xla_optim.backends.in_place import InPlaceRunner
from xla_optim.backends.protocol import Backend, Runner
from xla_optim.backends.scalars import Values, for_member
from xla_optim.compat.tensors import as_real
from xla_optim.ir import interpreter, settings


class TensorBackend(Backend):
    name = "tensor"

    def obstacle(self, batch: Batch) -> str | None:
        return None

    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Operands]]:
        return [TensorRunner(batch, step, compiling=compiling) for batch in batches]


class Work(NamedTuple):
    """The tensor part of one batch's update, which torch.compile turns into a graph.

    Every number that can change is in `table`, so Dynamo guards none of them.
    """

    code: Listing
    dtype: torch.dtype
    coefficient_dtypes: tuple[torch.dtype, ...]
    tensors: list[list[Tensor]]  # For each member: the parameter, its state and its gradient.
    first_indices: list[int | Tensor | None]
    table: Tensor


def finish(works: list[Work]) -> None:
    """The function that Dynamo traces."""
    with torch.no_grad():
        for work in works:
            for place, tensors in enumerate(work.tensors):
                coefficients = [
                    work.table[place, column].to(dtype)
                    for column, dtype in enumerate(work.coefficient_dtypes)
                ]
                first_index = work.first_indices[place]
                _write(tensors, compute(work.code, work.dtype, tensors, first_index, coefficients))


def _write(tensors: list[Tensor], results: list[Tensor]) -> None:
    """The gradient comes last, and has a result only if the program overwrites it."""
    for place, result in enumerate(results):
        as_real(tensors[place]).copy_(result)


class TensorRunner(InPlaceRunner):
    def __init__(self, batch: Batch, step: Step, *, compiling: bool) -> None:
        super().__init__(batch, step)
        self._is_ordinary = batch.traits.dense
        self._is_traced = compiling and not (batch.traits.sparse or self.differentiable)

    def _launch(self, operands: Operands, values: Values) -> Work | None:
        program, phase, members = self._program, self._program.update, self._batch.members
        rows = self._rows(operands)
        if self._is_traced:
            code = listing(program, phase, (), merge=False)
            dtypes = (interpreter.torch_dtype(x.kind, program.dtype) for x in phase.coefficients)
            firsts = [member.indices() if phase.uses_index else None for member in members]
            table = self._scalars.table(values)
            return Work(code, program.dtype, tuple(dtypes), rows, firsts, table)
        if self._is_ordinary and not any(values[node].ndim for node in phase.coefficients):
            self._update_alike(operands, rows, values)
            return None
        for place, (*targets, grad) in operands.only_present(enumerate(rows)):
            by_rows = grad.is_sparse and self._zeros_change_nothing(operands, members[place].group)
            if by_rows and (factor := self._factor_of_gradient(values, place)) is not None:
                targets[0].add_(grad, alpha=factor)  # Repeated rows need not be merged first.
                continue
            if by_rows:
                merged = grad.coalesce()
                indices = tuple(merged.indices())
                touched = [target[indices] for target in targets]
                self._update([*touched, merged.values()], values, place)
                for target, new in zip(targets, touched, strict=True):
                    target[indices] = new
            else:
                merged = grad if grad.layout is torch.strided else grad.to_dense()
                self._update([*targets, merged], values, place)
            if program.writes_grad and merged is not grad:
                grad.copy_(merged if merged.is_sparse else merged.sparse_mask(grad.coalesce()))
        return None

    def _update_alike(self, operands: Operands, rows: list[list[Tensor]], values: Values) -> None:
        """For members with equal coefficients, which share one listing."""
        program, phase = self._program, self._program.update
        coefficients = [for_member(node, values[node], 0) for node in phase.coefficients]
        code = listing(program, phase, coefficients, merge=True)
        for member, row in operands.only_present(zip(self._batch.members, rows, strict=True)):
            first = member.indices() if phase.uses_index else None
            _write(row, compute(code, program.dtype, row, first, coefficients))

    def _update(self, tensors: list[Tensor], values: Values, place: int) -> None:
        program, member = self._program, self._batch.members[place]
        results = outputs_for_member(program, program.update, tensors, values, place, member)
        _write(tensors, results)

    def _factor_of_gradient(self, values: Values, place: int) -> float | None:
        """The multiple of the gradient that the update adds, if that is all it does."""
        program, phase = self._program, self._program.update
        coefficients = [for_member(node, values[node], place) for node in phase.coefficients]
        code = listing(program, phase, coefficients, merge=True)
        if len(code.outputs) != 1 or len(code.instructions) != 1 or self.differentiable:
            return None
        node = code.instructions[0].node
        is_sum = isinstance(node.attr, Merged) and node.attr.function == "add"
        if not is_sum or node.args[::2] != (program.param, program.grad):
            return None
        factor = dict(zip(phase.coefficients, coefficients, strict=True)).get(node.args[1])
        return None if factor is None else float(node.attr.sign * factor)

    def _zeros_change_nothing(self, operands: Operands, group: int) -> bool:
        options = settings.fill(self._program.structure, operands.numbers[group])
        return self._program.keeps_idle_rows and self._program.rule.sparse_update(options) == "rows"

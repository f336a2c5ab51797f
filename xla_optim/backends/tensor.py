"""One parameter at a time with plain torch ops: right for any device, subclass or autograd mode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.listing import Listing, decisions, listing
from xla_optim.backends.runner import NativeRunner
from xla_optim.backends.scalars import for_member
from xla_optim.batch import Step
from xla_optim.tensors import as_real, element_index
from xla_optim.tracing import evaluate, settings


class TensorRunner(NativeRunner):
    def run(self, step: Step) -> None:
        program, values = self._program, self._scalars.evaluate(step)
        columns, grads = self._columns(step), step.grads(self._batch)
        for place, member in enumerate(self._batch.members):
            targets, grad = [column[place] for column in columns], grads[place]
            coefficients = [for_member(n, values[n], place) for n in program.coefficients]
            code = listing(program, decisions(coefficients), merge=False)
            first_index = member.first_index if program.uses_index else None
            if grad.is_sparse and self._zeros_change_nothing(step):
                merged = grad.coalesce()
                rows = tuple(merged.indices())
                touched = [target[rows] for target in targets]
                update(code, program.dtype, touched, merged.values(), first_index, coefficients)
                for target, new in zip(targets, touched, strict=True):
                    target[rows] = new
            else:
                merged = grad if grad.layout is torch.strided else grad.to_dense()
                update(code, program.dtype, targets, merged, first_index, coefficients)
            if program.new_grad and merged is not grad:
                grad.copy_(merged if merged.is_sparse else merged.sparse_mask(grad.coalesce()))
        self._scalars.commit(step, values)

    def _zeros_change_nothing(self, step: Step) -> bool:
        options = settings.fill(self._program.structure, step.numbers[self._batch.group])
        return self._program.rule._sparse_update(options) == "rows"


def update(
    code: Listing,
    dtype: torch.dtype,
    targets: Sequence[Tensor],
    grad: Tensor,
    first_index: int | None,
    coefficients: Sequence[Any],
) -> None:
    """Step one parameter and its state tensors in place. torch.compile can trace this."""
    # Autograd saves the inputs, so under differentiable=True they must not be overwritten.
    copy = torch.is_grad_enabled()
    inputs = [as_real(x).to(dtype, copy=copy) for x in [targets[0], grad, *targets[1:]]]
    param = inputs[0]
    index = None if first_index is None else element_index(param, first_index)
    registers: list[Any] = [*inputs, index, *coefficients]
    for node, args, dead in code.instructions:
        registers.append(evaluate.on_torch(node, [registers[i] for i in args], param, dtype))
        for register in dead:
            registers[register] = None
    # A result that is an input, or a view of one, would change as the others are stored.
    results = [
        registers[i].clone() if shares_memory(code, i, len(registers)) else registers[i]
        for i in code.outputs
    ]
    for target, result in zip([*targets, grad], results, strict=False):
        as_real(target).copy_(result)


def shares_memory(code: Listing, register: int, register_count: int) -> bool:
    instruction = register - (register_count - len(code.instructions))
    return instruction < 0 or code.instructions[instruction].node.op in evaluate.VIEW_OPS

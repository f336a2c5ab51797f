"""What the runners that work with torch's own tensors have in common."""

import abc
import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Operands, Step
from xla_optim.backends.eager.listing import run_listing
from xla_optim.backends.platforms import platform_of
from xla_optim.backends.protocol import PartialTotals, Runner, commit_whole
from xla_optim.backends.scalars import ScalarStage, Values
from xla_optim.compat.tensors import as_real, element_index, is_plain
from xla_optim.ir.graph import Node
from xla_optim.ir.program import Program

_form = operator.attrgetter("shape", "dtype", "device", "layout")


class NativeRunner(Runner[Operands]):
    """Runs one batch. It updates tensors in place, so only scalar state is left to commit."""

    def __init__(
        self,
        batch: Batch,
        step: Step,
        program: Program | None = None,
        wanted: Sequence[Node] | None = None,
    ) -> None:
        self._batch, self._program = batch, program or batch.program
        self._platform = platform_of(batch.device)
        self.differentiable = bool(batch.program.options.get("differentiable"))
        self._params = [member.param for member in batch.members]
        coefficients = self._program.update.coefficients if wanted is None else wanted
        operands = step.operands(batch)
        self._scalars = ScalarStage(batch, self._program, operands, coefficients)
        self._measuring = {
            depth: ScalarStage(batch, batch.program, operands, phase.coefficients, updates=False)
            for depth, phase in batch.program.measures.items()
            if phase.body and not batch.is_repeat
        }
        # A tensor that has moved may now share memory with another, which only planning finds.
        plain = all(is_plain(x) and x.layout is torch.strided for x in self._written(operands))
        self._address = self._platform.address if plain else id
        self._expected = self._describe(operands)

    def bind(self, step: Step) -> Operands | None:
        operands = step.operands(self._batch)
        return operands if self._scalars.fits(operands) and self._fits(operands) else None

    def measure(self, bound: Operands, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        batch, program = self._batch, self._batch.program
        phase = program.measures.get(depth)
        if phase is None or batch.is_repeat:
            return []
        params, *state = self._columns(bound)
        inputs = [params, bound.grads, *state]
        if not phase.body:
            columns = dict(zip(program.inputs, inputs, strict=True))
            terms = [columns[node] for node in phase.outputs]
        else:
            # Each member's terms are joined at once, so that only one member's are in memory.
            values = self._measuring[depth].evaluate(bound, global_numbers)
            terms = [[] for _ in phase.totals]
            for place, row in enumerate(zip(*inputs, strict=True)):
                results = run_listing(program, phase, row, values, place, batch.members[place])
                for found, total, result in zip(terms, phase.totals, results, strict=True):
                    found.append(self._platform.total(total.combine, [result], program.dtype))
        return [
            (total, self._platform.total(total.combine, tensors, program.dtype))
            for total, tensors in zip(phase.totals, terms, strict=True)
        ]

    def update(self, bound: Operands, global_numbers: GlobalNumbers) -> object:
        values = self._scalars.evaluate(bound, global_numbers)
        deferred = self._launch(bound, values)
        commit_whole(lambda: self._scalars.commit(bound, values))
        return deferred

    @abc.abstractmethod
    def _launch(self, operands: Operands, values: Values) -> object:
        """Runs the tensor part of the update, given the values of its scalar part."""

    def _fits(self, operands: Operands) -> bool:
        return self._describe(operands) == self._expected

    def _columns(self, operands: Operands) -> list[list[Tensor]]:
        """The parameters, then each of their state tensors."""
        return [self._params, *map(operands.state.__getitem__, self._program.tensors)]

    def _written(self, operands: Operands) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self._columns(operands)))

    def _describe(self, operands: Operands) -> list[object]:
        written = self._written(operands)
        return [list(map(_form, [*written, *operands.grads])), list(map(self._address, written))]


def obstacle_to_lists(batch: Batch) -> str | None:
    """What only plain ops on one tensor at a time can take."""
    if batch.traits.sparse:
        return "the gradients are sparse"
    return None if batch.traits.plain else "the parameters are a tensor subclass"


def element_orders(params: list[Tensor], program: Program) -> list[Tensor | None]:
    """For a layout such as channels_last, the index of the element at each place in memory."""
    made: dict[object, Tensor] = {}
    for param in params:
        layout = (param.shape, param.stride())
        if program.update.uses_index and not param.is_contiguous() and layout not in made:
            like = as_real(param.detach())
            made[layout] = torch.empty_like(like, dtype=torch.int32).copy_(element_index(like, 0))
    return [made.get((param.shape, param.stride())) for param in params]

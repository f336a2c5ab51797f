"""What the runners that work with torch's own tensors have in common."""

import abc
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Member, Operands, Step
from xla_optim.backends.eager.listing import outputs_for_member
from xla_optim.backends.platforms import platform_of
from xla_optim.backends.protocol import PartialTotals, Runner, commit_whole
from xla_optim.backends.scalars import ScalarStage, Values
from xla_optim.compat.tensors import Layouts, as_real, element_index, is_plain
from xla_optim.ir.graph import Node
from xla_optim.ir.program import Program

_form = operator.attrgetter("shape", "dtype", "device", "layout")


class InPlaceRunner(Runner[Operands]):
    """Runs one batch. It updates tensors in place, so only scalar state is left to commit."""

    walks_memory = False
    """Whether it relies on the tensors' strides, which every step must then check."""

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
        written, grads = self._written(operands), operands.grads
        plain = all(is_plain(x) and x.layout is torch.strided for x in written)
        self._address = self._platform.address if plain else id
        self._addresses = list(map(self._address, written))
        self._layouts = (Layouts(written), Layouts(grads)) if self.walks_memory else None
        self._forms = list(map(_form, [*written, *grads]))

    def bind(self, step: Step) -> Operands | None:
        operands = step.operands(self._batch)
        return operands if self._scalars.fits(operands) and self._fits(operands) else None

    def measure(self, bound: Operands, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        batch, program = self._batch, self._batch.program
        phase = program.measures.get(depth)
        if phase is None or batch.is_repeat or is_idle(bound):
            return []
        if not phase.body:
            params, *state = self._columns(bound)
            columns = dict(zip(program.inputs, [params, bound.grads, *state], strict=True))
            terms = [bound.only_present(columns[node]) for node in phase.outputs]
        else:
            # Each member's terms are joined at once, so that only one member's are in memory.
            values = self._measuring[depth].evaluate(bound, global_numbers)
            terms = [[] for _ in phase.totals]
            for i, row in bound.only_present(enumerate(self._rows(bound))):
                results = outputs_for_member(program, phase, row, values, i, batch.members[i])
                for found, total, result in zip(terms, phase.totals, results, strict=True):
                    found.append(self._platform.total(total.combine, [result], program.dtype))
        return [
            (total, self._platform.total(total.combine, tensors, program.dtype))
            for total, tensors in zip(phase.totals, terms, strict=True)
        ]

    def update(self, bound: Operands, global_numbers: GlobalNumbers) -> list[Any]:
        if is_idle(bound):
            return []
        values = self._scalars.evaluate(bound, global_numbers)
        deferred = self._launch(bound, values)
        commit_whole(lambda: self._scalars.commit(bound, values))
        return [deferred] if deferred else []

    @abc.abstractmethod
    def _launch(self, operands: Operands, values: Values) -> object:
        """Runs the tensor part of the update, given the values of its scalar part."""

    def _fits(self, operands: Operands) -> bool:
        written, grads = self._written(operands), operands.grads
        if self._layouts:
            are_alike = self._layouts[0].match(written) and self._layouts[1].match(grads)
        else:
            are_alike = list(map(_form, [*written, *grads])) == self._forms
        return are_alike and list(map(self._address, written)) == self._addresses

    def _columns(self, operands: Operands) -> list[list[Tensor]]:
        """The parameters, then each of their state tensors."""
        return [self._params, *map(operands.state.__getitem__, self._program.tensors)]

    def _written(self, operands: Operands) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self._columns(operands)))

    def _rows(self, operands: Operands) -> list[list[Tensor]]:
        """For each member: the parameter, its state tensors and its gradient."""
        return list(map(list, zip(*self._columns(operands), operands.grads, strict=True)))


def is_idle(operands: Operands) -> bool:
    return operands.present is not None and not any(operands.present)


def obstacle_to_lists(batch: Batch) -> str | None:
    """What only plain ops on one tensor at a time can take."""
    if batch.traits.sparse:
        return "the gradients are sparse"
    return None if batch.traits.plain else "the parameters are a tensor subclass"


def element_orders(members: Sequence[Member], program: Program) -> list[Tensor | None]:
    """The index of the element at each place in memory, for channels_last or a shard of columns."""
    made: dict[object, Tensor] = {}
    keys = [
        (x.param.shape, x.param.stride(), id(x.order)) for x in members if program.update.uses_index
    ]
    for member, key in zip(members, keys, strict=False):
        if member.param.is_contiguous():
            made.update({} if member.order is None else {key: member.order})
        elif key not in made:
            like = as_real(member.param.detach())
            order = element_index(like, 0 if member.order is None else member.order)
            made[key] = torch.empty_like(like, dtype=torch.int32).copy_(order)
    return list(map(made.get, keys)) or [None] * len(members)

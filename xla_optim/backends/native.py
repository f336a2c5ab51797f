"""What the runners that work with torch's own tensors have in common."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Step
from xla_optim.backends.eager.listing import run_listing
from xla_optim.backends.platforms import platform_of
from xla_optim.backends.protocol import Partials, Runner
from xla_optim.backends.scalars import ScalarStage, Values
from xla_optim.compat.tensors import as_real, element_index, is_plain
from xla_optim.ir.graph import Node
from xla_optim.ir.program import Program

_form = operator.attrgetter("shape", "dtype", "device", "layout")


class NativeRunner(Runner):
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
        self._scalars = ScalarStage(batch, self._program, step, coefficients)
        self._measuring = {
            depth: ScalarStage(batch, batch.program, step, phase.coefficients, updates=False)
            for depth, phase in batch.program.measures.items()
            if phase.body and not batch.is_repeat
        }
        # Whatever moves may now share memory, which only planning finds.
        plain = all(is_plain(x) and x.layout is torch.strided for x in self._written(step))
        self._address = self._platform.address if plain else id
        self._expected = self._describe(step)

    def fits(self, step: Step) -> bool:
        return self._scalars.fits(step) and self._describe(step) == self._expected

    def measure(self, step: Step, depth: int) -> Partials:
        batch, program = self._batch, self._batch.program
        phase = program.measures.get(depth)
        if phase is None or batch.is_repeat:
            return []
        params, *state = self._columns(step)
        inputs = [params, step.grads(batch), *state]
        if not phase.body:
            columns = dict(zip(program.inputs, inputs, strict=True))
            terms = [columns[node] for node in phase.outputs]
        else:
            # Each member's terms are joined at once, so that only one member's are in memory.
            values, terms = self._measuring[depth].evaluate(step), [[] for _ in phase.totals]
            for place, row in enumerate(zip(*inputs, strict=True)):
                results = run_listing(program, phase, row, values, place, batch.members[place])
                for found, total, result in zip(terms, phase.totals, results, strict=True):
                    found.append(self._platform.total(total.combine, [result], program.dtype))
        return [
            (total, self._platform.total(total.combine, tensors, program.dtype))
            for total, tensors in zip(phase.totals, terms, strict=True)
        ]

    def prepare(self, step: Step) -> Values:
        return self._scalars.evaluate(step)

    def commit(self, step: Step, prepared: Any) -> None:
        self._scalars.commit(step, prepared)

    def _columns(self, step: Step) -> list[list[Tensor]]:
        """The parameters, then each of their state tensors."""
        return [self._params, *(step.entries(self._batch, key) for key in self._program.tensors)]

    def _written(self, step: Step) -> list[Tensor]:
        return list(itertools.chain.from_iterable(self._columns(step)))

    def _describe(self, step: Step) -> list[object]:
        written = self._written(step)
        forms = list(map(_form, [*written, *step.grads(self._batch)]))
        return [forms, list(map(self._address, written))]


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

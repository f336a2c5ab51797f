"""What the back ends that walk raw memory have in common."""

import functools
import os
from collections.abc import Sequence

import torch

from xla_optim.backends.batch import Batch, Operands, Step
from xla_optim.backends.native import NativeRunner, obstacle_to_lists
from xla_optim.compat.tensors import Layouts
from xla_optim.ir.graph import Node
from xla_optim.ir.program import Program


def obstacle_to_fusing(batch: Batch) -> str | None:
    if problem := obstacle_to_lists(batch):
        return problem
    return None if batch.traits.dense else "a parameter is strided, or laid out unlike its gradient"


@functools.cache
def survive_forks() -> None:
    """A forked child lacks OpenMP's threads, and would wait for them for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class FusedRunner(NativeRunner):
    def __init__(
        self, batch: Batch, step: Step, program: Program, wanted: Sequence[Node] | None = None
    ) -> None:
        super().__init__(batch, step, program, wanted)
        operands = step.operands(batch)
        self._layouts = Layouts(self._written(operands)), Layouts(operands.grads)

    def _fits(self, operands: Operands) -> bool:
        """Checks everything that the kernel takes on trust."""
        written = self._written(operands)
        return (
            self._layouts[0].match(written)
            and self._layouts[1].match(operands.grads)
            and [list(map(self._address, written))] == self._expected
        )

    def _describe(self, operands: Operands) -> list[object]:
        return [list(map(self._address, self._written(operands)))]

    def _mark_written(self, operands: Operands) -> None:
        grads = operands.grads if self._program.writes_grad else []
        torch.autograd.graph.increment_version([*self._written(operands), *grads])

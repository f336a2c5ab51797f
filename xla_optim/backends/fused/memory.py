"""What the back ends that walk raw memory have in common."""

import functools
import itertools
import os

import torch

from xla_optim.backends.batch import Batch, Operands
from xla_optim.backends.in_place import InPlaceRunner, obstacle_to_lists


def obstacle_to_fusing(batch: Batch) -> str | None:
    if problem := obstacle_to_lists(batch):
        return problem
    return None if batch.traits.dense else "a parameter is strided, or laid out unlike its gradient"


@functools.cache
def survive_forks() -> None:
    """Gives a forked child one thread: it lacks OpenMP's others, and would wait for them."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


class FusedRunner(InPlaceRunner):
    walks_memory = True

    def _mark_written(self, operands: Operands) -> None:
        """Tells autograd of writes that went past torch's dispatcher."""
        columns = [*self._columns(operands), *[operands.grads] * self._program.writes_grad]
        if operands.present:
            columns = list(map(operands.only_present, columns))
        torch.autograd.graph.increment_version(list(itertools.chain.from_iterable(columns)))

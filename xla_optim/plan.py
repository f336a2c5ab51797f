"""Everything about a step that stays the same from one step to the next."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.backends import xla
from xla_optim.backends.aten import AtenRunner
from xla_optim.backends.compiled import CompiledRunner
from xla_optim.backends.foreach import ForeachRunner
from xla_optim.backends.gate import Gate
from xla_optim.backends.kernel import KernelRunner
from xla_optim.backends.runner import Runner
from xla_optim.backends.tensor import TensorRunner
from xla_optim.batch import Batch, Step

_RUNNERS: dict[str, Callable[[Batch, Step], Runner]] = {
    "aten": AtenRunner,
    "kernel": KernelRunner,
    "foreach": ForeachRunner,
}


class Plan:
    """The runners for placed batches. It holds the parameters, so that their ids stay valid."""

    def __init__(
        self,
        rounds: Sequence[Sequence[Batch]],
        params: list[Tensor],
        step: Step,
        gate: Gate | None,
        *,
        compiling: bool,
    ) -> None:
        self.gate = gate
        self.batches = [batch for batches in rounds for batch in batches]
        self._params = params
        self.runners: list[Runner] = []
        for batches in rounds:
            self.runners += [xla.XlaRunner(some, step) for some in _share_computations(batches)]
            self.runners += [
                _native_runner(batch, step, compiling)
                for batch in batches
                if batch.backend != "xla"
            ]
        self.xla_devices = list({b.device for b in self.batches if b.backend == "xla"})
        self.is_on_cuda = any(batch.device.type == "cuda" for batch in self.batches)

    def fits(self, step: Step) -> bool:
        try:
            return all(runner.fits(step) for runner in self.runners)
        except (KeyError, TypeError, AttributeError, RuntimeError):
            return False  # An entry is gone, or is no ordinary tensor. Planning will say which.

    def launches_itself(self, compiling: bool) -> bool:
        """Whether nobody will call `torch_xla.sync()` after this step."""
        return bool(self.xla_devices) and (compiling or xla_runtime.is_eager())


def _share_computations(batches: Sequence[Batch]) -> list[list[Batch]]:
    shared: dict[object, list[list[Batch]]] = defaultdict(lambda: [[]])
    for batch in batches:
        if batch.backend == "xla":
            lists = shared[batch.device, batch.program.dtype]
            if sum(len(b.members) for b in [*lists[-1], batch]) > xla.MAX_PARAMS:
                lists.append([])
            lists[-1].append(batch)
    return [some for lists in shared.values() for some in lists]


def _native_runner(batch: Batch, step: Step, compiling: bool) -> Runner:
    if batch.backend in _RUNNERS:
        return _RUNNERS[batch.backend](batch, step)
    is_dense = step.grads(batch)[0].layout is torch.strided
    if compiling and is_dense and not batch.program.options.get("differentiable"):
        return CompiledRunner(batch, step)
    return TensorRunner(batch, step)

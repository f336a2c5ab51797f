"""One generated multi-tensor loop for each element-wise program: C++ on CPU, Triton on CUDA."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim import build_cache
from xla_optim.backends.batch import Batch, Step
from xla_optim.backends.fused import cpp_kernel, triton_kernel
from xla_optim.backends.fused.memory import FusedRunner, obstacle_to_fusing
from xla_optim.backends.protocol import Backend, Runner
from xla_optim.backends.scalars import Values
from xla_optim.compat.tensors import as_real, element_index
from xla_optim.ir.primitives import SHAPED, Op
from xla_optim.ir.program import Program

LAUNCHERS: dict[str, type[cpp_kernel.Launcher | triton_kernel.Launcher]] = {
    "cpu": cpp_kernel.Launcher,
    "cuda": triton_kernel.Launcher,
}


class KernelBackend(Backend):
    name = "kernel"
    primitives = frozenset(cpp_kernel.SPELLING.keys() & triton_kernel.SPELLING.keys())
    declines = SHAPED | {Op.SEED}  # Seeds are among the coefficients.

    def obstacle(self, batch: Batch) -> str | None:
        device = batch.device.type
        if device not in LAUNCHERS:
            return f"no kernels are generated for {device}"
        if not batch.program.elementwise:
            return "the rule is not element-wise"
        if device == "cuda" and not triton_kernel.is_available():
            return "Triton is not installed"
        return obstacle_to_fusing(batch)

    def runners(self, batches: Sequence[Batch], step: Step, *, compiling: bool) -> list[Runner]:
        return [KernelRunner(batch, step) for batch in batches]


def build(batch: Batch) -> str | None:
    """Builds the kernel, and says why if that fails."""
    if LAUNCHERS[batch.device.type] is not cpp_kernel.Launcher:
        return None
    try:
        cpp_kernel.load(batch.program.expanded)
    except build_cache.BuildError as error:
        _warn_once(str(error).splitlines()[0])
        return f"the kernel could not be built: {error}"
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"xla_optim cannot fuse this optimizer on CPU. {problem}", stacklevel=1)


def _element_orders(params: list[Tensor], program: Program) -> list[Tensor | None]:
    """For a layout such as channels_last, the index of the element at each place in memory."""
    made: dict[object, Tensor] = {}
    for param in params:
        layout = (param.shape, param.stride())
        if program.update.uses_index and not param.is_contiguous() and layout not in made:
            order = torch.empty_like(param.detach(), dtype=torch.int32)
            made[layout] = order.copy_(element_index(order, 0))
    return [made.get((param.shape, param.stride())) for param in params]


class KernelRunner(FusedRunner):
    def __init__(self, batch: Batch, step: Step) -> None:
        super().__init__(batch, step, batch.program.expanded)
        rows = zip(*self._columns(step), strict=True)
        self._orders = _element_orders(self._params, batch.program)
        self._launch = LAUNCHERS[batch.device.type](
            self._program,
            batch.device,
            [as_real(param.detach()).numel() for param in self._params],
            [member.first_index for member in batch.members],
            [0 if order is None else order.data_ptr() for order in self._orders],
            [tensor.data_ptr() for row in rows for tensor in row],
        )

    def launch(self, step: Step, prepared: Values) -> None:
        grads = step.grads(self._batch)
        if self._batch.dtype.is_complex:
            grads = [grad.resolve_conj() for grad in grads]
        self._launch(list(map(Tensor.data_ptr, grads)), self._scalars.table(prepared))
        self._mark_written(step)

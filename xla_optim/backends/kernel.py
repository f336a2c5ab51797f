"""One generated multi-tensor loop for each element-wise program: C++ on CPU, Triton on CUDA."""

import functools
import warnings

import torch
from torch import Tensor

from xla_optim import build_cache
from xla_optim.backends import cpp_kernel, triton_kernel
from xla_optim.backends.fused import FusedRunner
from xla_optim.batch import Batch, Step
from xla_optim.tensors import as_real, element_index
from xla_optim.tracing.program import Program

LAUNCHERS: dict[str, type[cpp_kernel.Launcher | triton_kernel.Launcher]] = {
    "cpu": cpp_kernel.Launcher,
    "cuda": triton_kernel.Launcher,
}


def obstacle(program: Program, device: torch.device) -> str | None:
    """Why no kernel can be generated for this program, or None if one can."""
    if not program.elementwise:
        return "the rule is not element-wise"
    if device.type == "cuda":
        return None if triton_kernel.is_available() else "Triton is not installed"
    return None if device.type == "cpu" else f"no kernels are generated for {device.type}"


def build_problem(program: Program, device: torch.device) -> str | None:
    """Builds the kernel, and says why if that fails."""
    if LAUNCHERS[device.type] is not cpp_kernel.Launcher:
        return None
    try:
        cpp_kernel.load(program)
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
        if program.uses_index and not param.is_contiguous() and layout not in made:
            order = torch.empty_like(param.detach(), dtype=torch.int32)
            made[layout] = order.copy_(element_index(order, 0))
    return [made.get((param.shape, param.stride())) for param in params]


class KernelRunner(FusedRunner):
    def __init__(self, batch: Batch, step: Step) -> None:
        super().__init__(batch, step)
        rows = zip(*self._columns(step), strict=True)
        self._orders = _element_orders(self._params, batch.program)
        self._launch = LAUNCHERS[batch.device.type](
            batch.program,
            batch.device,
            [as_real(param.detach()).numel() for param in self._params],
            [member.first_index for member in batch.members],
            [0 if order is None else order.data_ptr() for order in self._orders],
            [tensor.data_ptr() for row in rows for tensor in row],
        )

    def run(self, step: Step) -> None:
        values, grads = self._scalars.evaluate(step), step.grads(self._batch)
        if self._batch.dtype.is_complex:
            grads = [grad.resolve_conj() for grad in grads]
        self._launch(list(map(Tensor.data_ptr, grads)), self._scalars.table(values))
        self._mark_written(step)
        self._scalars.commit(step, values)

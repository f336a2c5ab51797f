"""One generated multi-tensor loop for each element-wise program: C++ on CPU, Triton on CUDA."""

import functools
import warnings

import torch
from torch import Tensor

from xla_optim import build_cache
from xla_optim.backends import cpp_kernel, triton_kernel
from xla_optim.backends.fused import FusedRunner
from xla_optim.backends.runner import Grads, Numbers
from xla_optim.backends.scalars import ScalarStage
from xla_optim.batch import Batch
from xla_optim.tensors import as_real
from xla_optim.tracing.program import Program

LAUNCHERS: dict[str, type[cpp_kernel.Launcher | triton_kernel.Launcher]] = {
    "cpu": cpp_kernel.Launcher,
    "cuda": triton_kernel.Launcher,
}


def obstacle(program: Program, device: torch.device) -> str | None:
    """Why no kernel can be generated for this program, or None once it has been."""
    if not program.elementwise:
        return "the rule is not element-wise"
    if device.type == "cuda":
        return None if triton_kernel.is_available() else "Triton is not installed"
    if device.type != "cpu":
        return f"no kernels are generated for {device.type}"
    try:
        cpp_kernel.load(program)
    except build_cache.BuildError as error:
        _warn_once(str(error).splitlines()[0])
        return f"the kernel could not be built: {error}"
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"xla_optim cannot fuse this optimizer on CPU. {problem}", stacklevel=1)


class KernelRunner(FusedRunner):
    def __init__(self, batch: Batch, grads: Grads) -> None:
        super().__init__(batch, grads)
        self._scalars = ScalarStage(batch, batch.program.coefficients)
        self._launch = LAUNCHERS[batch.device.type](
            batch.program,
            batch.device,
            [as_real(param.detach()).numel() for param in self._params],
            [member.first_index for member in batch.members],
            [tensor.data_ptr() for tensor in self._written],
        )

    def run(self, grads: Grads, numbers: Numbers) -> None:
        values = self._scalars.evaluate(numbers[self._batch.group])
        own = self._own(grads)
        if self._batch.dtype.is_complex:
            own = [grad.resolve_conj() for grad in own]
        self._launch(list(map(Tensor.data_ptr, own)), self._scalars.table(values))
        self._mark_written()
        self._scalars.commit(values)

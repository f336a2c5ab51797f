"""Generated multi-tensor loops for a program: C++ on CPU, Triton on CUDA."""

import functools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim import build_cache
from xla_optim.backends.batch import Batch, GlobalNumbers, Operands, Step
from xla_optim.backends.fused import cpp_kernel, cpp_source, triton_kernel
from xla_optim.backends.fused.axes import MULTIPLIES, Unfusable
from xla_optim.backends.fused.loops import ABSENT, Nest, nests_of
from xla_optim.backends.fused.memory import FusedRunner, obstacle_to_fusing
from xla_optim.backends.fused.tiles import Tables
from xla_optim.backends.in_place import element_orders, is_idle
from xla_optim.backends.protocol import Backend, PartialTotals, Runner
from xla_optim.backends.scalars import ScalarStage, Values
from xla_optim.compat.tensors import as_real

# The module that launches generated kernels on each type of device.
LAUNCHERS = {"cpu": cpp_kernel, "cuda": triton_kernel}
NO_TRITON = "Triton is not installed"


class KernelBackend(Backend):
    name = "kernel"

    def obstacle(self, batch: Batch) -> str | None:
        device = batch.device.type
        if device not in LAUNCHERS:
            return f"no kernels are generated for {device}"
        if problem := obstacle_to_fusing(batch):
            return problem
        if batch.program.has_products:
            return MULTIPLIES
        try:
            nests = _nests(batch)
        except Unfusable as error:
            return str(error)
        if not batch.traits.row_major and any(nest.needs_row_major for nest in nests):
            return "the rule reduces along axes, and a parameter is not contiguous"
        return NO_TRITON if device == "cuda" and not triton_kernel.is_available() else None

    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Operands]]:
        return [KernelRunner(batch, step) for batch in batches]


def uses_triton(device: torch.device) -> bool:
    return LAUNCHERS[device.type] is triton_kernel


def triton_build(batch: Batch) -> object:
    return triton_kernel.build_key(_nests(batch), batch.program.param.dims or (1,))


def build(batch: Batch) -> str | None:
    """Builds a C++ kernel, and says why if that fails. Triton's are built by their trial."""
    if uses_triton(batch.device):
        return None
    try:
        cpp_kernel.load(cpp_source.generate(_nests(batch)))
    except build_cache.BuildError as error:
        _warn_once(str(error).splitlines()[0])
        return f"the kernel could not be built: {error}"
    return None


def _nests(batch: Batch) -> tuple[Nest, ...]:
    return nests_of(batch.program.expanded, batch.traits.grad_dtype.to_real())


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"xla_optim cannot fuse this optimizer on CPU. {problem}", stacklevel=1)


class KernelRunner(FusedRunner):
    def __init__(self, batch: Batch, step: Step) -> None:
        program, nests = batch.program.expanded, _nests(batch)
        super().__init__(batch, step, program, nests[-1].coefficients)
        self._orders, operands = element_orders(batch.members, program), step.operands(batch)
        slots = [
            [m.first_index, 0 if order is None else order.data_ptr(), *map(Tensor.data_ptr, row)]
            for m, order, *row in zip(
                batch.members, self._orders, *self._columns(operands), strict=True
            )
        ]
        shapes = [
            (as_real(param.detach()).numel(),) if program.param.dims is None else param.shape
            for param in self._params
        ]
        module = LAUNCHERS[batch.device.type]
        tables = (Tables(nest, batch.device, shapes, slots, module.tile_for) for nest in nests)
        *measures, self._update = (module.Launcher(nests, each) for each in tables)
        self._measures = {
            depth: (launch, ScalarStage(batch, program, operands, nest.coefficients, updates=False))
            for depth, launch, nest in zip(program.measures, measures, nests, strict=False)
            # A kernel sees a complex number as two real ones, which would give the wrong size.
            if not (batch.is_repeat or batch.dtype.is_complex)
        }

    def measure(self, bound: Operands, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        if depth not in self._measures or is_idle(bound):
            return super().measure(bound, global_numbers, depth)
        (launch, scalars), program = self._measures[depth], self._program
        grads = _addresses(bound.grads, bound.present)
        shares = launch(grads, scalars.table(scalars.evaluate(bound, global_numbers)))
        return [
            (total, self._platform.total(total.combine, [share], program.dtype))
            for total, share in zip(program.measures[depth].totals, shares, strict=True)
        ]

    def _launch(self, operands: Operands, values: Values) -> None:
        grads = operands.grads
        if self._batch.dtype.is_complex:
            grads = [grad.resolve_conj() for grad in grads]
        self._update(_addresses(grads, operands.present), self._scalars.table(values))
        self._mark_written(operands)


def _addresses(grads: list[Tensor], present: list[bool] | None) -> list[int]:
    if present is None:
        return list(map(Tensor.data_ptr, grads))
    return [x.data_ptr() if is_here else ABSENT for x, is_here in zip(grads, present, strict=True)]

"""One parameter at a time with plain torch ops: right for any device, subclass or autograd mode."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Operands, Step
from xla_optim.backends.eager.compiled import CompiledRunner
from xla_optim.backends.eager.listing import run_listing
from xla_optim.backends.native import NativeRunner
from xla_optim.backends.protocol import Backend, Runner
from xla_optim.backends.scalars import Values
from xla_optim.compat.tensors import as_real
from xla_optim.ir import interpreter, settings

_KEEP_IDLE_ROWS = {"Skip", "Unscale", "Clip", "Maximize", "Rounding", "Precision"}


class TensorBackend(Backend):
    name = "tensor"
    primitives = interpreter.TORCH_PRIMITIVES

    def obstacle(self, batch: Batch) -> str | None:
        return None

    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Operands]]:
        def is_traced(batch: Batch) -> bool:
            return compiling and not (
                batch.traits.sparse or batch.program.options.get("differentiable")
            )

        return [(CompiledRunner if is_traced(b) else TensorRunner)(b, step) for b in batches]


class TensorRunner(NativeRunner):
    def _launch(self, operands: Operands, values: Values) -> None:
        columns, grads = self._columns(operands), operands.grads
        for place, member in enumerate(self._batch.members):
            targets, grad = [column[place] for column in columns], grads[place]
            if grad.is_sparse and self._zeros_change_nothing(operands, member.group):
                merged = grad.coalesce()
                rows = tuple(merged.indices())
                touched = [target[rows] for target in targets]
                self._update(touched, merged.values(), values, place)
                for target, new in zip(targets, touched, strict=True):
                    target[rows] = new
            else:
                merged = grad if grad.layout is torch.strided else grad.to_dense()
                self._update(targets, merged, values, place)
            if self._program.writes_grad and merged is not grad:
                grad.copy_(merged if merged.is_sparse else merged.sparse_mask(grad.coalesce()))

    def _update(self, targets: list[Tensor], grad: Tensor, values: Values, place: int) -> None:
        program, inputs = self._program, [targets[0], grad, *targets[1:]]
        member = self._batch.members[place]
        results = run_listing(program, program.update, inputs, values, place, member)
        for target, result in zip([*targets, grad], results, strict=False):
            as_real(target).copy_(result)

    def _zeros_change_nothing(self, operands: Operands, group: int) -> bool:
        options = settings.fill(self._program.structure, operands.numbers[group])
        # Others may change a row whose gradient is zero.
        is_plain_rule = set(self._program.transforms) <= _KEEP_IDLE_ROWS
        return is_plain_rule and self._program.rule.sparse_update(options) == "rows"

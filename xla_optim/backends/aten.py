"""ATen's hand-written fused kernels: the only second implementation of any rule."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.foreach import Piece, chunks
from xla_optim.backends.fused import FusedRunner
from xla_optim.backends.scalars import Values, for_member
from xla_optim.batch import Batch, Step
from xla_optim.graph import Level, Value
from xla_optim.tracing import settings
from xla_optim.tracing.program import Program
from xla_optim.tracing.stages import GRAD_SCALE

Options = Mapping[str, Any]
Lists = list[list[Tensor]]  # The parameters, the gradients, then each state tensor.


def _adam(lists: Lists, steps: list[Tensor], options: Options, **common: Any) -> None:
    kernel = torch._fused_adamw_ if options["decoupled_weight_decay"] else torch._fused_adam_
    params, grads, exp_avgs, exp_avg_sqs, *largest = lists
    beta1, beta2 = options["betas"]
    kernel(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        largest[0] if largest else [],
        steps,
        beta1=beta1,
        beta2=beta2,
        eps=options["eps"],
        amsgrad=bool(largest),
        **common,
    )


def _sgd(lists: Lists, steps: list[Tensor], options: Options, **common: Any) -> None:
    momentum = options["momentum"]
    torch._fused_sgd_(
        lists[0],
        lists[1],
        lists[2] if momentum else [],
        momentum=momentum,
        dampening=0.0,
        nesterov=bool(options["nesterov"]),
        is_first_step=False,
        **common,
    )


def _adagrad(lists: Lists, steps: list[Tensor], options: Options, **common: Any) -> None:
    params, grads, sums = lists
    torch._fused_adagrad_(
        params, grads, sums, steps, lr_decay=options["lr_decay"], eps=options["eps"], **common
    )


class _Kernel(NamedTuple):
    call: Callable[..., None]
    devices: tuple[str, ...]
    narrow_on_cpu: bool = True


_KERNELS = {
    "xla_optim.optimizers.adam.AdamRule": _Kernel(_adam, ("cpu", "cuda", "mps")),
    # On CPU it leaves most elements of a 16-bit tensor unchanged.
    "xla_optim.optimizers.sgd.SGDRule": _Kernel(_sgd, ("cpu", "cuda", "mps"), narrow_on_cpu=False),
    "xla_optim.optimizers.adagrad.AdagradRule": _Kernel(_adagrad, ("cpu",)),
}


def _kernel(program: Program) -> _Kernel | None:
    rule = type(program.rule)
    return _KERNELS.get(f"{rule.__module__}.{rule.__qualname__}")


def obstacle(program: Program, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why ATen cannot run this program, or None if it can."""
    kernel, precision, options = _kernel(program), program.precision, program.options
    if kernel is None or device.type not in kernel.devices:
        return f"ATen has no fused kernel for this rule on {device.type}"
    narrow = dtype is not program.dtype
    if dtype.is_complex or (narrow and device.type == "cpu" and not kernel.narrow_on_cpu):
        return f"ATen's kernel does not handle {dtype}"
    if precision.state_dtype is not dtype or precision.effective_dtype is not dtype:
        return "ATen's kernel has no precision options"
    if narrow and program.multiplier is not None:
        return "ATen's kernel would round the scaled gradients"
    if options.get("_uses_dampening"):
        return "ATen's kernel cannot tell each parameter's first dampened step"
    for name, option in options.items():
        parts = option if isinstance(option, tuple) else (option,)
        live = any(isinstance(x, Value) and x.node.level is Level.DEVICE for x in parts)
        if live and not name.startswith("_") and (name, device.type) != ("lr", "cuda"):
            return f"ATen's kernel does not take {name} as a device tensor"
    return None


class AtenRunner(FusedRunner):
    def __init__(self, batch: Batch, step: Step) -> None:
        program, kernel = batch.program, _kernel(batch.program)
        assert kernel is not None
        gate = [node for node in (program.multiplier, program.skip) if node is not None]
        super().__init__(batch, step, gate)
        self._call = kernel.call
        # The kernels want the new count of each parameter as a float32 tensor of its own.
        self._counts = torch.zeros(len(self._params), dtype=torch.float32, device=batch.device)
        self._steps = list(self._counts.unbind())

    def run(self, step: Step) -> None:
        program, grads, columns = self._program, step.grads(self._batch), self._columns(step)
        values = self._scalars.evaluate(step)
        options = settings.fill(program.structure, step.numbers[self._batch.group])
        if count := program.new_scalars.get("step"):
            self._counts.copy_(self._scalars.on_device(count, values[count]))
        common = self._common_arguments(options, values)
        if program.multiplier is None:
            self._call([columns[0], grads, *columns[1:]], self._steps, options, **common)
        else:
            # The kernel's own `grad_scale` would write the clipped gradients back.
            multiplier = for_member(program.multiplier, values[program.multiplier], 0)
            rows = zip(grads, *columns, strict=True)
            pieces = [Piece(place, list(row), 0) for place, row in enumerate(rows)]
            for chunk in chunks(pieces, self._batch.device, split=True):
                raw, params, *state = map(list, zip(*(p.tensors for p in chunk), strict=True))
                scaled = list(torch._foreach_mul(raw, multiplier))
                steps = [self._steps[piece.place] for piece in chunk]
                self._call([params, scaled, *state], steps, options, **common)
            if program.new_grad:
                scale = options[GRAD_SCALE]
                torch._foreach_div_(grads, scale.reshape(()) if torch.is_tensor(scale) else scale)
        self._mark_written(step)
        self._scalars.commit(step, values)

    def _common_arguments(self, options: Options, values: Values) -> dict[str, Any]:
        lr, skip = options["lr"], self._program.skip
        common = {
            "lr": lr.reshape(()).to(self._counts) if isinstance(lr, Tensor) else lr,
            "weight_decay": options["weight_decay"],
            "maximize": bool(options["maximize"]),
        }
        if skip is not None:
            common["found_inf"] = self._scalars.on_device(skip, values[skip]).float()
        return common

"""ATen's hand-written fused kernels: the only second implementation of any rule."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, Operands, Step
from xla_optim.backends.eager.foreach import Piece, chunks
from xla_optim.backends.fused.memory import FusedRunner, obstacle_to_fusing, survive_forks
from xla_optim.backends.protocol import Backend, Runner
from xla_optim.backends.scalars import Values, for_member
from xla_optim.compat.tensors import has_own_kernel
from xla_optim.ir import settings
from xla_optim.ir.graph import Level, Node, Value
from xla_optim.ir.program import Program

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
    op: str
    narrow_on_cpu: bool = True


_KERNELS = {
    "xla_optim.optimizers.adam.AdamRule": _Kernel(_adam, "_fused_adamw_"),
    # On CPU it leaves most elements of a 16-bit tensor unchanged.
    "xla_optim.optimizers.sgd.SGDRule": _Kernel(_sgd, "_fused_sgd_", narrow_on_cpu=False),
    "xla_optim.optimizers.adagrad.AdagradRule": _Kernel(_adagrad, "_fused_adagrad_"),
}


def _kernel(program: Program) -> _Kernel | None:
    rule = type(program.rule)
    kernel = _KERNELS.get(f"{rule.__module__}.{rule.__qualname__}")
    if kernel and kernel.call is _adam and not program.options["decoupled_weight_decay"]:
        return kernel._replace(op="_fused_adam_")  # A vendor may have only one of the two.
    return kernel


class AtenBackend(Backend):
    name = "aten"

    def obstacle(self, batch: Batch) -> str | None:
        program, device, dtype = batch.program, batch.device, batch.dtype
        kernel, options = _kernel(program), program.options
        if kernel is None or not has_own_kernel(kernel.op, device):
            return f"ATen has no fused kernel for this rule on {device.type}"
        if problem := obstacle_to_fusing(batch):
            return problem
        narrow = dtype is not program.dtype
        if dtype.is_complex or (narrow and device.type == "cpu" and not kernel.narrow_on_cpu):
            return f"ATen's kernel does not handle {dtype}"
        if batch.traits.grad_dtype is not dtype:
            return f"ATen's kernel takes no {batch.traits.grad_dtype} gradients for {dtype} weights"
        if program.outline is None or set(program.storage.values()) - {dtype}:
            return "ATen's kernel computes the bare rule, and the options ask for more"
        if narrow and program.outline.multiplier:
            return "ATen's kernel would round the scaled gradients"
        if options.get("_uses_dampening"):
            return "ATen's kernel cannot tell each parameter's first dampened step"
        for name, option in options.items():
            parts = option if isinstance(option, tuple) else (option,)
            live = any(isinstance(x, Value) and x.node.level is Level.DEVICE for x in parts)
            if live and (name, device.type) != ("lr", "cuda"):
                return f"ATen's kernel does not take {name} as a device tensor"
        return None

    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Operands]]:
        return [AtenRunner(batch, step) for batch in batches]


class AtenRunner(FusedRunner):
    def __init__(self, batch: Batch, step: Step) -> None:
        program, kernel = batch.program, _kernel(batch.program)
        assert kernel is not None and program.outline is not None
        super().__init__(batch, step, program, [x for x in program.outline if isinstance(x, Node)])
        self._call, self._outline = kernel.call, program.outline
        if batch.device.type == "cpu":
            survive_forks()
        # The kernels want the new count of each parameter as a float32 tensor of its own.
        self._counts = torch.zeros(len(self._params), dtype=torch.float32, device=batch.device)
        self._steps = list(self._counts.unbind())
        self._options: dict[int, tuple[Sequence[settings.Number], Options]] = {}
        # They take their options as numbers, so each group is a call.
        self._spans: list[tuple[int, slice]] = []
        for group, members in itertools.groupby(member.group for member in batch.members):
            start = self._spans[-1][1].stop if self._spans else 0
            self._spans.append((group, slice(start, start + len(list(members)))))

    def _launch(self, operands: Operands, values: Values) -> None:
        program, (params, *state) = self._program, self._columns(operands)
        lists = [params, operands.grads, *state, self._steps]
        if count := program.new_scalars.get("step"):
            if isinstance(values[count], float):
                self._counts.fill_(values[count])
            else:
                self._counts.copy_(self._scalars.on_device(count, values[count]))
        for group, span in self._spans:
            options = self._options_of(group, operands.numbers[group])
            own = [column[span] for column in lists]
            if operands.present:
                own = [list(itertools.compress(x, operands.present[span])) for x in own]
            if own[0]:
                self._launch_group(own, options, values, span.start)
        if unscale := self._outline.written_multiplier:
            grads = operands.only_present(operands.grads)
            torch._foreach_mul_(grads, for_member(unscale, values[unscale], 0))
        self._mark_written(operands)

    def _options_of(self, group: int, numbers: Sequence[settings.Number]) -> Options:
        known, options = self._options.get(group, ((), {}))
        if not options or any(map(operator.is_not, numbers, known)):
            options = settings.fill(self._program.structure, numbers)
            self._options[group] = list(numbers), options
        return options

    def _launch_group(self, lists: Lists, options: Options, values: Values, place: int) -> None:
        *tensors, steps = lists
        lr, (negates, factor, _, skip) = options["lr"], self._outline
        common = {
            "lr": lr.reshape(()).to(self._counts) if isinstance(lr, Tensor) else lr,
            "weight_decay": options["weight_decay"],
            "maximize": negates,
        }
        if skip:
            common["found_inf"] = self._scalars.on_device(skip, values[skip]).float()
        if factor is None:
            self._call(tensors, steps, options, **common)
            return
        # The kernel's own `grad_scale` would write the clipped gradients back.
        multiplier = for_member(factor, values[factor], place)
        pieces = [Piece(i, list(row), 0) for i, row in enumerate(zip(*tensors, strict=True))]
        for chunk in chunks(pieces, self._batch.device, split=True):
            params, raw, *state = map(list, zip(*(p.tensors for p in chunk), strict=True))
            scaled = list(torch._foreach_mul(raw, multiplier))
            self._call([params, scaled, *state], [steps[p.place] for p in chunk], options, **common)

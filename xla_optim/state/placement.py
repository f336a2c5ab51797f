"""Completes the drafts of state: makes what is missing, and moves what a step could not use.

Whatever a step can use stays the very tensor that the user put there.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.backends import xla_state
from xla_optim.batch import Batch, Member
from xla_optim.graph import Kind, Level, Node, schedule
from xla_optim.state import counts
from xla_optim.state.validation import state_shape
from xla_optim.tensors import as_real, is_xla
from xla_optim.tracing import evaluate
from xla_optim.tracing.program import Program
from xla_optim.tracing.settings import Number


def place(batch: Batch, numbers: Sequence[Number], *, for_step: bool) -> None:
    """On XLA, scalars go to the device only `for_step`, when it is known if it can be skipped."""
    program, on_xla = batch.program, batch.device.type == "xla"
    initial = _Initial(program, numbers)
    members = list({id(member.draft): member for member in batch.members}.values())
    on_device = program.scalars_on_device and (for_step or not on_xla)
    for key in program.initial:  # In torch's order of keys.
        if key in program.scalars:
            _place_scalars(batch, members, key, initial, on_device=on_device)
            continue
        dtype = batch.state_dtypes[key]
        for member in members:
            if key in member.draft:
                member.draft[key] = _usable(member.draft[key], member.param, dtype)
            else:
                member.draft[key] = initial.tensor(key, member.param, dtype)
    if on_xla:
        xla_state.upload_state(batch, members, may_pack=batch.backend != "tensor")


class _Initial:
    """Evaluates the rule's `init` on demand."""

    def __init__(self, program: Program, numbers: Sequence[Number]) -> None:
        self._program = program
        self._numbers = dict(zip(program.numbers, numbers, strict=False))
        self._values: dict[Node, Any] = {}

    def number(self, node: Node) -> float:
        if node not in self._values:
            order = schedule([node])
            self._values.update((n, float(self._numbers[n])) for n in order if n.op == "number")
            evaluate.on_host([n for n in order if n.op != "number"], self._values)
        return float(self._values[node])

    def tensor(self, key: str, param: Tensor, dtype: torch.dtype) -> Tensor:
        node = self._program.initial[key]
        shape = state_shape(self._program, key, param)
        if node.op == "full" and node.args[0].level is not Level.TENSOR:
            number = self.number(node.args[0])
            fill = complex(number, number) if dtype.is_complex else number
            if is_xla(param):  # Filled on the host, to be device data before the first step.
                return torch.full(shape, fill, dtype=dtype, device="cpu")
            if shape == param.shape:
                return torch.full_like(param.detach(), fill, dtype=dtype)
            return param.detach().new_full(shape, fill, dtype=dtype)
        source = as_real(param.detach().cpu() if is_xla(param) else param.detach())
        order = schedule([node])
        values: dict[Node, Any] = {
            n: evaluate.as_python(n, self.number(n)) for n in order if n.level < Level.TENSOR
        }
        values[self._program.param] = source.to(self._program.dtype)
        evaluate.run_on_torch(schedule([node], values), values, source, self._program.dtype)
        made = torch.view_as_complex(values[node]) if dtype.is_complex else values[node]
        return made.to(dtype, copy=True)


def _usable(tensor: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    """For an XLA parameter, a result that is not `tensor` is on the CPU, ready for the upload."""
    tensor = tensor if tensor.layout is torch.strided else tensor.to_dense()
    if not is_xla(param):
        return tensor.to(param.device, dtype)
    if (tensor.device, tensor.dtype) == (param.device, dtype) and not _lost_sharding(tensor, param):
        return tensor
    return tensor.detach().cpu().to(dtype)


def _lost_sharding(tensor: Tensor, param: Tensor) -> bool:
    if not (xla_runtime.is_spmd() and tensor.shape == param.shape):
        return False
    is_settled = xla_runtime.is_sharded(tensor) or xla_runtime.is_pending([tensor])
    return xla_runtime.is_sharded(param) and not is_settled


def _place_scalars(
    batch: Batch, members: list[Member], key: str, initial: _Initial, *, on_device: bool
) -> None:
    def is_placed(entry: Any) -> bool:
        return isinstance(entry, Tensor) and (entry.device == batch.device or not on_device)

    members = [member for member in members if not is_placed(member.draft.get(key))]
    if not members:
        return
    program = batch.program
    values = [
        initial.number(program.initial[key]) if value is None else value
        for value in counts.read([member.draft.get(key) for member in members])
    ]
    is_counter = program.scalars[key].kind is Kind.INT
    device = batch.device if on_device else None
    dtype = counts.dtype_for(values, is_counter=is_counter, device=device)
    if on_device and batch.device.type == "xla":
        column = torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype)
        made = xla_state.upload_scalars(batch, column)
    else:
        made = [torch.tensor(value, dtype=dtype, device=device or "cpu") for value in values]
    for member, tensor in zip(members, made, strict=True):
        member.draft[key] = tensor

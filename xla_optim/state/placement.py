"""Makes missing state, and moves all state to the device, dtype and packs that a step needs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim import xla_runtime
from xla_optim.batch import Batch, Member
from xla_optim.graph import Kind, Level, Node, schedule
from xla_optim.state.packs import Pack, Row, reclaim, resolve, rows_per_pack
from xla_optim.state.validation import state_shape
from xla_optim.tensors import as_real, is_plain, is_xla
from xla_optim.tracing import evaluate
from xla_optim.tracing.program import Program
from xla_optim.tracing.settings import Number

FLOAT32_COUNTS_TO = 2**24


def place(batch: Batch, numbers: Sequence[Number], *, for_step: bool) -> None:
    """Complete and move each member's state. Members that share packs end up next to each other.

    Scalars go to the device only `for_step`, when it is known whether the step can be skipped.
    """
    program = batch.program
    initial = _Initial(program, numbers)
    if batch.device.type == "xla":
        _place_on_xla(batch, initial)
    else:
        for member in batch.members:
            for key in program.tensors:
                member.state[key] = _native_tensor(batch, member, key, initial)
    on_device = for_step and program.scalars_on_device
    for key in program.scalars:
        _place_scalars(batch, key, initial, on_device=on_device, keep_rows=not for_step)
    for member in batch.members:  # torch's order of keys.
        member.state = {key: member.state[key] for key in (*program.initial, *member.state)}


def host_scalar_dtype(values: Sequence[float], *, is_counter: bool) -> torch.dtype:
    """torch's dtype for scalar state, unless a count has outgrown it."""
    outgrown = is_counter and max(values) >= FLOAT32_COUNTS_TO
    wide = outgrown or torch.get_default_dtype() is torch.float64
    return torch.float64 if wide else torch.float32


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


def _tensor_dtype(batch: Batch, key: str) -> torch.dtype:
    return batch.dtype if batch.dtype.is_complex else batch.program.precision.storage(key)


def _native_tensor(batch: Batch, member: Member, key: str, initial: _Initial) -> Tensor:
    param, dtype = member.param, _tensor_dtype(batch, key)
    if key not in member.state:
        return initial.tensor(key, param, dtype)
    tensor: Tensor = resolve(member.state[key])
    tensor = (tensor.to_dense() if tensor.is_sparse else tensor).to(batch.device, dtype)
    if is_plain(param) and tensor.shape == param.shape and tensor.stride() != param.stride():
        # Fused kernels walk the parameter and its state through memory together.
        like_param = torch.empty_like(param.detach(), dtype=dtype)
        return tensor if like_param.stride() == tensor.stride() else like_param.copy_(tensor)
    return tensor


def _place_on_xla(batch: Batch, initial: _Initial) -> None:
    keys = list(batch.program.tensors)
    if not keys:
        return
    spmd = xla_runtime.is_spmd()
    # Rows are views, which need functionalization. Under SPMD any parameter may become sharded.
    can_pack = not spmd and xla_runtime.is_functional(batch.members[0].param)
    can_pack = can_pack and batch.backend == "xla" and batch.program.stackable
    small: dict[tuple[int, ...], list[Member]] = defaultdict(list)
    for member in batch.members:
        param, state = member.param, member.state
        on_host = []
        for key in keys:
            dtype = _tensor_dtype(batch, key)
            state[key] = reclaim(state.get(key))
            if state[key] is None:
                state[key] = initial.tensor(key, param, dtype)
            elif _is_placed(state[key], param, dtype, spmd):
                continue
            else:
                state[key] = resolve(state[key]).detach().cpu().to_dense().to(dtype)
            on_host.append(key)
        if can_pack and on_host == keys and rows_per_pack(param.shape) > 1:
            small[tuple(param.shape)].append(member)
        else:
            state.update((key, xla_runtime.upload_like(state[key], param)) for key in on_host)

    for shape, members in small.items():
        rows = rows_per_pack(shape)
        for start in range(0, len(members), rows):
            _pack(members[start : start + rows], keys, batch.device)

    together: dict[object, list[Member]] = defaultdict(list)
    for member in batch.members:
        slot = member.state[keys[0]]
        together[slot.pack if isinstance(slot, Row) else member].append(member)
    batch.members = [member for members in together.values() for member in members]


def _is_placed(slot: Any, param: Tensor, dtype: torch.dtype, spmd: bool) -> bool:
    tensor = slot.pack.tensor if isinstance(slot, Row) else slot
    if tensor.device != param.device or tensor.dtype != dtype:
        return False
    should_shard = spmd and tensor.shape == param.shape and xla_runtime.is_sharded(param)
    return not should_shard or xla_runtime.is_sharded(tensor) or xla_runtime.is_pending([tensor])


def _pack(members: list[Member], keys: list[str], device: torch.device) -> None:
    for key in keys:
        if len(members) == 1:
            members[0].state[key] = xla_runtime.upload(members[0].state[key], device)
        else:
            stacked = torch.stack([member.state[key] for member in members])
            _assign_rows(
                members, key, Pack(xla_runtime.upload(stacked, device), holds_scalars=False)
            )


def _assign_rows(members: list[Member], key: str, pack: Pack) -> None:
    for index, member in enumerate(members):
        member.state[key] = Row(pack, index)


def _place_scalars(
    batch: Batch, key: str, initial: _Initial, *, on_device: bool, keep_rows: bool
) -> None:
    program, kind = batch.program, batch.program.scalars[key].kind
    device = batch.device if on_device else torch.device("cpu")

    def is_placed(slot: Any) -> bool:
        return isinstance(slot, Row) and (keep_rows or slot.pack.tensor.device == device)

    members = [member for member in batch.members if not is_placed(member.state.get(key))]
    if not members:
        return
    slots = [member.state.get(key) for member in members]
    dtype = evaluate.torch_dtype(kind, program.dtype)
    if on_device and any(isinstance(slot, Tensor) and slot.requires_grad for slot in slots):
        # differentiable=True: keep the state's history.
        stacked = torch.stack([resolve(slot).reshape(()).to(device, dtype) for slot in slots])
        _assign_rows(members, key, Pack(stacked, holds_scalars=True))
        return
    values = [
        initial.number(program.initial[key]) if value is None else value
        for value in read_scalars(slots)
    ]
    if device.type == "cpu":
        wide = any(isinstance(slot, Tensor) and slot.dtype is torch.float64 for slot in slots)
        if not on_device or kind is Kind.FLOAT:
            dtype = (
                torch.float64 if wide else host_scalar_dtype(values, is_counter=kind is Kind.INT)
            )
    elif kind is Kind.FLOAT and torch.get_default_dtype() is not torch.float64:
        dtype = torch.float32
    column = torch.tensor(values, dtype=torch.float64, device="cpu").to(dtype)
    column = xla_runtime.upload(column, device) if device.type == "xla" else column.to(device)
    _assign_rows(members, key, Pack(column, holds_scalars=True, uniform=len(set(values)) == 1))


def read_scalars(slots: Sequence[Any]) -> list[Any]:
    """Scalar state as Python numbers, with one read for each pack. None stays None."""
    packs = {slot.pack for slot in slots if isinstance(slot, Row)}
    for pack in packs:
        pack.collect()
    columns = {pack: pack.tensor.tolist() for pack in packs}
    loose = [slot for slot in slots if isinstance(slot, Tensor) and is_xla(slot)]
    downloaded = dict(zip(map(id, loose), xla_runtime.download(loose), strict=True))

    def read(slot: Any) -> float:
        if isinstance(slot, Row):
            return float(columns[slot.pack][slot.index])
        slot = downloaded.get(id(slot), slot)
        return float(slot.item() if isinstance(slot, Tensor) else slot)

    return [None if slot is None else read(slot) for slot in slots]

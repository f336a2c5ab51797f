"""The scalar part of a step, for all of a batch's parameters at once.

Each value is one number while the parameters agree on it, and otherwise a vector.
"""

import ctypes
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Operands
from xla_optim.backends.platforms import platform_of
from xla_optim.compat.tensors import call_each
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Kind, Level, Node, schedule
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program

Values = dict[Node, Any]

FLOAT32_COUNTS_TO = 2**24

_CELLS: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
_dtype_of, _value_of = operator.attrgetter("dtype"), operator.attrgetter("value")


class HostColumn:
    """One scalar of every member, each in a CPU tensor of its own."""

    def __init__(self, entries: list[Tensor], *, is_counter: bool) -> None:
        self._is_counter = is_counter
        # Reading or writing one by its address costs a tenth of a call into torch. A NumPy view
        # would be safe without `fits`, but it forbids resizing the storage, as offloading does.
        self._cells: list[Any] = []
        if all(type(x) is Tensor and x.is_cpu and x.dtype in _CELLS for x in entries):
            self._cells = [_CELLS[x.dtype].from_address(x.data_ptr()) for x in entries]
        self._dtypes = list(map(_dtype_of, entries))
        self._address = Tensor.data_ptr if self._cells else id
        self._addresses = list(map(self._address, entries))
        # They are held so that their memory, or else their ids, stay valid.
        self._held = list(map(Tensor.detach, entries)) if self._cells else entries

    def fits(self, entries: list[Tensor]) -> bool:
        """The cells may be used only after this has found them to be the entries' memory."""
        return (
            list(map(self._address, entries)) == self._addresses
            and list(map(_dtype_of, entries)) == self._dtypes
        )

    def read(self) -> Any:
        numbers = list(map(_value_of, self._cells) if self._cells else map(float, self._held))
        agree = numbers.count(numbers[0]) == len(numbers)
        return np.float64(numbers[0]) if agree else np.array(numbers, dtype=np.float64)

    def write(self, entries: list[Tensor], value: Any) -> None:
        is_vector = isinstance(value, np.ndarray)
        numbers = value.tolist() if is_vector else itertools.repeat(float(value))
        is_full = self._is_counter and (value.max() if is_vector else value) >= FLOAT32_COUNTS_TO
        if self._cells and not is_full:
            call_each(setattr, self._cells, itertools.repeat("value"), numbers)
            return
        for entry, number in zip(entries, numbers, strict=False):
            if is_full and entry.dtype in (torch.float32, torch.int32):
                entry.data = entry.double()
            entry.fill_(number)


class HostStage:
    """Computes in float64 whatever part of `wanted` the host can, and if it `updates`, of the new
    scalar state.
    """

    def __init__(
        self,
        batch: Batch,
        program: Program,
        operands: Operands,
        wanted: Sequence[Node],
        *,
        updates: bool,
    ) -> None:
        self._batch, self._program = batch, program
        self.order = schedule([*wanted, *(program.new_scalars.values() if updates else ())])
        self._columns = {
            key: HostColumn(operands.state[key], is_counter=node.kind is Kind.INT)
            for key, node in program.scalars.items()
            if not program.scalars_on_device and (updates or node in self.order)
        }
        on_host = [node for node in self.order if node.level is Level.HOST]
        self._numbers = [node for node in on_host if node.op is Op.NUMBER]
        self._globals = [node for node in on_host if node.op is Op.GLOBAL]
        self._constants: Values = {}
        self._latest: tuple[list[Any], Values] | None = None
        interpreter.on_host([node for node in on_host if node.op is Op.CONST], self._constants)
        self._computed = [node for node in on_host if node.args]
        places = {group: place for place, group in enumerate(batch.groups)}
        self.group_places = np.array([places[member.group] for member in batch.members])
        self.first_of_each_group = np.unique(self.group_places, return_index=True)[1]
        sources = schedule(program.new_scalars.values())
        self.scalars_vary_by_group = len(places) > 1 and any(n.op is Op.NUMBER for n in sources)

    def fits(self, operands: Operands) -> bool:
        return all(column.fits(operands.state[key]) for key, column in self._columns.items())

    def evaluate(self, operands: Operands, global_numbers: GlobalNumbers) -> Values:
        """Without scalar state, it gives the very same values until an option changes."""
        if self._columns or self._globals:
            return self._evaluate(operands, global_numbers)
        numbers = [operands.numbers[i][x.attr] for x in self._numbers for i in self._batch.groups]
        if self._latest is None or any(map(operator.is_not, numbers, self._latest[0])):
            self._latest = numbers, self._evaluate(operands, global_numbers)
        return self._latest[1]

    def _evaluate(self, operands: Operands, global_numbers: GlobalNumbers) -> Values:
        values, groups = self._constants.copy(), self._batch.groups
        for node in self._numbers:
            numbers = [operands.numbers[group][node.attr] for group in groups]
            agree = numbers.count(numbers[0]) == len(numbers)
            values[node] = np.float64(numbers[0]) if agree else np.array(numbers)[self.group_places]
        for node in self._globals:
            values[node] = np.float64(global_numbers[node.attr].item())
        for key, column in self._columns.items():
            values[self._program.scalars[key]] = column.read()
        interpreter.on_host(self._computed, values)
        return values

    def agrees_within_groups(self, values: Values) -> bool:
        """Whether the members of each group have the same scalar state on the host."""
        return all(
            not column.ndim or (column == column[self.first_of_each_group][self.group_places]).all()
            for column in (values[self._program.scalars[key]] for key in self._columns)
        )

    def commit(self, operands: Operands, values: Values) -> None:
        for key, column in self._columns.items():
            new = values[self._program.new_scalars[key]]
            if operands.present:
                new = np.where(operands.present, new, values[self._program.scalars[key]])
            column.write(operands.state[key], new)


class ScalarStage:
    """The host stage, then the rest of the scalar part with torch's ops."""

    def __init__(
        self,
        batch: Batch,
        program: Program,
        operands: Operands,
        wanted: Sequence[Node],
        *,
        updates: bool = True,
    ) -> None:
        self._batch, self._program, self._wanted = batch, program, wanted
        self._host = HostStage(batch, program, operands, wanted, updates=updates)
        on_device = [node for node in self._host.order if node.level is Level.DEVICE]
        self._numbers = [node for node in on_device if node.op in (Op.NUMBER, Op.GLOBAL)]
        self._computed = [node for node in on_device if node.args]
        read = (arg for node in self._computed for arg in node.args)
        self._from_host = [arg for arg in dict.fromkeys(read) if arg.level is Level.HOST]
        self._columns = program.scalars if program.scalars_on_device else {}
        self._held = [operands.state[key] for key in self._columns]
        self._staged: dict[str, tuple[Tensor, Sequence[Tensor]]] = {}
        self._latest: tuple[Values, Tensor] | None = None
        self._is_on_cpu = batch.device.type == "cpu"

    def fits(self, operands: Operands) -> bool:
        if not self._columns:
            return self._host.fits(operands)
        pairs = zip(map(operands.state.__getitem__, self._columns), self._held, strict=True)
        return self._host.fits(operands) and all(all(map(operator.is_, *pair)) for pair in pairs)

    def evaluate(self, operands: Operands, global_numbers: GlobalNumbers) -> Values:
        values = self._host.evaluate(operands, global_numbers)
        if not (self._numbers or self._columns):
            return values
        device, dtype = self._batch.device, self._program.dtype
        local = {
            node: self.on_device(node, values[node])
            if isinstance(values[node], np.ndarray)
            else interpreter.as_python(node, values[node])
            for node in self._from_host
        }
        for node in self._numbers:
            kind = interpreter.torch_dtype(node.kind, dtype)
            found = device_numbers(node, self._batch, operands, global_numbers)
            first, *others = each = [number.reshape(()).to(device, kind) for number in found]
            places = self._host.group_places
            local[node] = torch.stack([each[place] for place in places]) if others else first
        for key, node in self._columns.items():
            stored = torch.stack(_without_axes(operands.state[key]))
            local[node] = stored.to(interpreter.torch_dtype(node.kind, dtype))
        interpreter.run_on_torch(self._computed, local, self._batch.members[0].param, dtype)
        return local | values

    def commit(self, operands: Operands, values: Values) -> None:
        self._host.commit(operands, values)
        for key in self._columns:
            node, entries = self._program.new_scalars[key], operands.state[key]
            new = self.on_device(node, values[node]).expand(len(entries))
            if torch.is_grad_enabled():
                for entry, number in zip(entries, new, strict=True):
                    entry.copy_(number)
            else:
                numbers = operands.only_present(self._stage(key, new, entries[0].dtype))
                torch._foreach_copy_(operands.only_present(_without_axes(entries)), numbers)

    def _stage(self, key: str, column: Tensor, dtype: torch.dtype) -> Sequence[Tensor]:
        """Each number as a tensor. Making those views anew would cost more than the copy."""
        if key not in self._staged or self._staged[key][0].dtype is not dtype:
            with torch.inference_mode(False):
                vector = torch.empty(len(column), dtype=dtype, device=column.device)
                self._staged[key] = vector, vector.unbind()
        vector, numbers = self._staged[key]
        vector.copy_(column)
        return numbers

    def on_device(self, node: Node, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        device, dtype = self._batch.device, interpreter.torch_dtype(node.kind, self._program.dtype)
        if not isinstance(value, np.ndarray):
            return torch.full((), interpreter.as_python(node, value), dtype=dtype, device=device)
        if not platform_of(device).is_capturing(device):
            return torch.from_numpy(value).to(dtype).to(device, non_blocking=True)
        runs = [
            torch.full(
                (len(list(run)),), interpreter.as_python(node, x), dtype=dtype, device=device
            )
            for x, run in itertools.groupby(value)
        ]
        return torch.cat(runs)

    def table(self, values: Values) -> Tensor:
        """The wanted values on the device: one row for each member."""
        if self._numbers or self._columns or not self._is_on_cpu:
            return self._table(values)
        if self._latest is None or self._latest[0] is not values:
            self._latest = values, self._table(values)
        return self._latest[1]

    def _table(self, values: Values) -> Tensor:
        nodes, count = self._wanted, len(self._batch.members)
        dtype, device = self._program.dtype, self._batch.device
        on_device = {i: x for i, x in enumerate(map(values.get, nodes)) if isinstance(x, Tensor)}
        if nodes and (len(on_device) == len(nodes) or platform_of(device).is_capturing(device)):
            columns = [self.on_device(n, values[n]).to(dtype).expand(count) for n in nodes]
            return torch.stack(columns, 1)
        table = np.empty((count, len(nodes)), np.float64 if dtype is torch.float64 else np.float32)
        with np.errstate(over="ignore"):
            for column, node in enumerate(nodes):
                table[:, column] = 0 if column in on_device else values[node]
        made = torch.from_numpy(table)
        made = made if self._is_on_cpu else made.to(device, non_blocking=True)
        for column, value in on_device.items():
            made.select(1, column).copy_(value)
        return made


def device_numbers(
    node: Node, batch: Batch, operands: Operands, global_numbers: GlobalNumbers
) -> list[Any]:
    """The tensor for a global number, or each group's for an option or a group's state."""
    if node.op is Op.GLOBAL:
        return [global_numbers[node.attr]]
    return [operands.numbers[group][node.attr] for group in batch.groups]


def _without_axes(entries: list[Tensor]) -> list[Tensor]:
    return [entry.view(()) for entry in entries] if any(map(Tensor.dim, entries)) else entries


def for_member(node: Node, value: Any, place: int) -> Any:
    """One member's share of a value, as a Python number or a 0-d tensor."""
    value = value[place] if value.ndim else value
    return value if isinstance(value, Tensor) else interpreter.as_python(node, value)

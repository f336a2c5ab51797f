"""The scalar part of a step, for all of a batch's parameters at once.

Each value is one number while the parameters agree on it, and otherwise a vector.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.batch import Batch
from xla_optim.graph import Kind, Level, Node, schedule
from xla_optim.state.packs import Pack, Row
from xla_optim.state.placement import FLOAT32_COUNTS_TO
from xla_optim.tracing import evaluate
from xla_optim.tracing.settings import Number

Values = dict[Node, Any]


class Column:
    """One scalar state entry of every member, wherever its rows are."""

    def __init__(self, batch: Batch, key: str) -> None:
        self._rows: list[Row] = [member.state[key] for member in batch.members]
        self._is_counter = batch.program.scalars[key].kind is Kind.INT
        places: dict[Pack, list[int]] = defaultdict(list)
        for place, row in enumerate(self._rows):
            places[row.pack].append(place)
        self._segments = [
            (pack, np.array([self._rows[place].index for place in found]), np.array(found))
            for pack, found in places.items()
        ]
        pack, indices, _ = self._segments[0]
        in_order = len(places) == 1 and indices.tolist() == list(range(pack.size))
        self._whole = pack if in_order else None

    @property
    def uniform(self) -> bool:
        return self._whole is not None and self._whole.uniform

    def set_uniform(self, uniform: bool) -> None:
        for pack, _, _ in self._segments:
            pack.set_uniform(uniform)

    def collect(self) -> None:
        for pack, _, _ in self._segments:
            pack.collect()

    def read_host(self) -> Any:
        if self._whole is not None:
            numbers = self._whole.tensor.tolist()
        else:
            column = np.empty(len(self._rows))
            for pack, indices, places in self._segments:
                column[places] = pack.tensor.numpy()[indices]
            numbers = column.tolist()
        agree = numbers.count(numbers[0]) == len(numbers)
        return np.float64(numbers[0]) if agree else np.array(numbers, dtype=np.float64)

    def write_host(self, value: Any) -> None:
        is_vector = isinstance(value, np.ndarray)
        outgrown = self._is_counter and (value.max() if is_vector else value) >= FLOAT32_COUNTS_TO
        for pack, indices, places in self._segments:
            if outgrown:
                pack.widen()
            pack.tensor.numpy()[indices] = value[places] if is_vector else value

    def read_device(self) -> Tensor:
        if self._whole is not None:
            return self._whole.tensor.clone()
        return torch.stack([row.pack.tensor[row.index] for row in self._rows])

    def write_device(self, value: Tensor) -> None:
        if self._whole is not None:
            self._whole.tensor.copy_(value)
        else:
            for row, number in zip(self._rows, value.expand(len(self._rows)), strict=True):
                row.pack.tensor[row.index].copy_(number)


class HostStage:
    """Computes in float64 whatever part of `wanted` and the new scalar state the host can."""

    def __init__(self, batch: Batch, wanted: Sequence[Node]) -> None:
        program = self._program = batch.program
        self.columns = {key: Column(batch, key) for key in program.scalars}
        self._own = {} if program.scalars_on_device else self.columns
        self.order = schedule([*wanted, *program.new_scalars.values()])
        on_host = [node for node in self.order if node.level is Level.HOST]
        self._numbers = [node for node in on_host if node.op == "number"]
        self._constants: Values = {}
        evaluate.on_host([node for node in on_host if node.op == "const"], self._constants)
        self._computed = [node for node in on_host if node.args]

    def evaluate(self, numbers: Sequence[Number]) -> Values:
        for column in self.columns.values():
            column.collect()
        values = self._constants.copy()
        for node in self._numbers:
            values[node] = np.float64(numbers[node.attr])
        for key, column in self._own.items():
            values[self._program.scalars[key]] = column.read_host()
        evaluate.on_host(self._computed, values)
        return values

    def is_uniform(self, values: Values) -> bool:
        """Whether all members have the same scalar state, and so the same coefficients."""
        if self._program.scalars_on_device:
            return all(column.uniform for column in self.columns.values())
        return not any(isinstance(values[n], np.ndarray) for n in self._program.scalars.values())

    def commit(self, values: Values) -> None:
        for key, column in self._own.items():
            column.write_host(values[self._program.new_scalars[key]])


class ScalarStage:
    """The host stage, then the rest of the scalar part with torch's ops."""

    def __init__(self, batch: Batch, wanted: Sequence[Node]) -> None:
        self._batch, self._program = batch, batch.program
        self._host = HostStage(batch, wanted)
        on_device = [node for node in self._host.order if node.level is Level.DEVICE]
        self._numbers = [node for node in on_device if node.op == "number"]
        self._computed = [node for node in on_device if node.args]
        read = (arg for node in self._computed for arg in node.args)
        self._from_host = [arg for arg in dict.fromkeys(read) if arg.level is Level.HOST]
        self._columns = self._host.columns if self._program.scalars_on_device else {}
        self._uniform = False

    def evaluate(self, numbers: Sequence[Any]) -> Values:
        values = self._host.evaluate(numbers)
        if not (self._numbers or self._columns):
            return values
        device, dtype = self._batch.device, self._program.dtype
        self._uniform = self._host.is_uniform(values) and not torch.is_grad_enabled()
        local = {
            node: self.on_device(node, values[node])
            if isinstance(values[node], np.ndarray)
            else evaluate.as_python(node, values[node])
            for node in self._from_host
        }
        for node in self._numbers:
            local[node] = numbers[node.attr].reshape(()).to(device, dtype)
        for key, column in self._columns.items():
            node, stored = self._program.scalars[key], column.read_device()
            stored = stored[0] if self._uniform else stored
            local[node] = stored.to(evaluate.torch_dtype(node.kind, dtype))
        evaluate.run_on_torch(self._computed, local, self._batch.members[0].param, dtype)
        return local | values

    def commit(self, values: Values) -> None:
        self._host.commit(values)
        for key, column in self._columns.items():
            node = self._program.new_scalars[key]
            column.write_device(self.on_device(node, values[node]))
            column.set_uniform(self._uniform)

    def on_device(self, node: Node, value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value
        device, dtype = self._batch.device, evaluate.torch_dtype(node.kind, self._program.dtype)
        if isinstance(value, np.ndarray):
            return torch.from_numpy(value).to(dtype).to(device, non_blocking=True)
        return torch.full((), evaluate.as_python(node, value), dtype=dtype, device=device)

    def table(self, values: Values) -> Tensor:
        """The program's coefficients on the device: one row for each member."""
        nodes, count = self._program.coefficients, len(self._batch.members)
        dtype, device = self._program.dtype, self._batch.device
        if nodes and (self._numbers or self._columns or is_capturing(device)):
            columns = [self.on_device(n, values[n]).to(dtype).expand(count) for n in nodes]
            return torch.stack(columns, 1)
        table = np.empty((count, len(nodes)))
        for column, node in enumerate(nodes):
            table[:, column] = values[node]
        return torch.from_numpy(table).to(dtype).to(device, non_blocking=True)


def for_member(node: Node, value: Any, place: int) -> Any:
    """One member's share of a value, as a Python number or a 0-d tensor."""
    value = value[place] if value.ndim else value
    return value if isinstance(value, Tensor) else evaluate.as_python(node, value)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which rules out copies from the host."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

"""The scalar part of a step, for all of a batch's parameters at once.

Each value is one number while the parameters agree on it, and otherwise a vector.
"""

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.batch import Batch, Step
from xla_optim.graph import Kind, Level, Node, schedule
from xla_optim.state.counts import FLOAT32_COUNTS_TO
from xla_optim.tracing import evaluate

Values = dict[Node, Any]

_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int32, torch.int64)


class HostColumn:
    """One scalar of every member, each in a CPU tensor of its own."""

    def __init__(self, entries: list[Tensor], *, is_counter: bool) -> None:
        self._is_counter = is_counter
        # Through NumPy, reading or writing one costs a tenth of a call into torch.
        self._cells: list[Any] = []
        if all(type(x) is Tensor and x.dtype in _NUMPY_DTYPES for x in entries):
            self._cells = [entry.detach().numpy().reshape(()) for entry in entries]
        self._address = Tensor.data_ptr if self._cells else id
        self._addresses = list(map(self._address, entries))
        self._held = [] if self._cells else entries  # So that their ids stay valid.

    def fits(self, entries: list[Tensor]) -> bool:
        return list(map(self._address, entries)) == self._addresses

    def read(self) -> Any:
        numbers = list(map(float, self._cells or self._held))
        agree = numbers.count(numbers[0]) == len(numbers)
        return np.float64(numbers[0]) if agree else np.array(numbers, dtype=np.float64)

    def write(self, entries: list[Tensor], value: Any) -> None:
        is_vector = isinstance(value, np.ndarray)
        numbers = value.tolist() if is_vector else itertools.repeat(float(value))
        is_full = self._is_counter and (value.max() if is_vector else value) >= FLOAT32_COUNTS_TO
        if self._cells and not is_full:
            collections.deque(map(np.ndarray.fill, self._cells, numbers), maxlen=0)
            return
        for entry, number in zip(entries, numbers, strict=False):
            if is_full and entry.dtype in (torch.float32, torch.int32):
                entry.data = entry.double()
            entry.fill_(number)


class HostStage:
    """Computes in float64 whatever part of `wanted` and the new scalar state the host can."""

    def __init__(self, batch: Batch, step: Step, wanted: Sequence[Node]) -> None:
        program = self._program = batch.program
        self._batch = batch
        self._columns = {
            key: HostColumn(step.entries(batch, key), is_counter=node.kind is Kind.INT)
            for key, node in program.scalars.items()
            if not program.scalars_on_device
        }
        self.order = schedule([*wanted, *program.new_scalars.values()])
        on_host = [node for node in self.order if node.level is Level.HOST]
        self._numbers = [node for node in on_host if node.op == "number"]
        self._constants: Values = {}
        evaluate.on_host([node for node in on_host if node.op == "const"], self._constants)
        self._computed = [node for node in on_host if node.args]

    def fits(self, step: Step) -> bool:
        return all(x.fits(step.entries(self._batch, key)) for key, x in self._columns.items())

    def evaluate(self, step: Step) -> Values:
        values, numbers = self._constants.copy(), step.numbers[self._batch.group]
        for node in self._numbers:
            values[node] = np.float64(numbers[node.attr])
        for key, column in self._columns.items():
            values[self._program.scalars[key]] = column.read()
        evaluate.on_host(self._computed, values)
        return values

    def is_uniform(self, values: Values) -> bool:
        """Whether all members have the same scalar state on the host."""
        scalars = self._program.scalars
        return not any(isinstance(values[scalars[key]], np.ndarray) for key in self._columns)

    def commit(self, step: Step, values: Values) -> None:
        for key, column in self._columns.items():
            column.write(step.entries(self._batch, key), values[self._program.new_scalars[key]])


class ScalarStage:
    """The host stage, then the rest of the scalar part with torch's ops."""

    def __init__(self, batch: Batch, step: Step, wanted: Sequence[Node]) -> None:
        self._batch, self._program = batch, batch.program
        self._host = HostStage(batch, step, wanted)
        on_device = [node for node in self._host.order if node.level is Level.DEVICE]
        self._numbers = [node for node in on_device if node.op == "number"]
        self._computed = [node for node in on_device if node.args]
        read = (arg for node in self._computed for arg in node.args)
        self._from_host = [arg for arg in dict.fromkeys(read) if arg.level is Level.HOST]
        self._columns = self._program.scalars if self._program.scalars_on_device else {}
        self._held = [step.entries(batch, key) for key in self._columns]

    def fits(self, step: Step) -> bool:
        entries = (step.entries(self._batch, key) for key in self._columns)
        pairs = zip(entries, self._held, strict=True)
        return self._host.fits(step) and all(all(map(operator.is_, *pair)) for pair in pairs)

    def evaluate(self, step: Step) -> Values:
        values, numbers = self._host.evaluate(step), step.numbers[self._batch.group]
        if not (self._numbers or self._columns):
            return values
        device, dtype = self._batch.device, self._program.dtype
        local = {
            node: self.on_device(node, values[node])
            if isinstance(values[node], np.ndarray)
            else evaluate.as_python(node, values[node])
            for node in self._from_host
        }
        for node in self._numbers:
            local[node] = torch.as_tensor(numbers[node.attr]).reshape(()).to(device, dtype)
        for key, node in self._columns.items():
            stored = torch.stack(_without_axes(step.entries(self._batch, key)))
            local[node] = stored.to(evaluate.torch_dtype(node.kind, dtype))
        evaluate.run_on_torch(self._computed, local, self._batch.members[0].param, dtype)
        return local | values

    def commit(self, step: Step, values: Values) -> None:
        self._host.commit(step, values)
        for key in self._columns:
            node, entries = self._program.new_scalars[key], step.entries(self._batch, key)
            new = self.on_device(node, values[node]).expand(len(entries))
            if torch.is_grad_enabled():
                for entry, number in zip(entries, new, strict=True):
                    entry.copy_(number)
            else:
                torch._foreach_copy_(_without_axes(entries), new.to(entries[0].dtype).unbind())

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


def _without_axes(entries: list[Tensor]) -> list[Tensor]:
    return [entry.view(()) if entry.ndim else entry for entry in entries]


def for_member(node: Node, value: Any, place: int) -> Any:
    """One member's share of a value, as a Python number or a 0-d tensor."""
    value = value[place] if value.ndim else value
    return value if isinstance(value, Tensor) else evaluate.as_python(node, value)


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which rules out copies from the host."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()

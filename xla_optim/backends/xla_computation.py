"""Builds and caches the XLA computation that updates a set of parameters."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import torch

from xla_optim.backends.xla_lowering import Lowered, Lowering
from xla_optim.backends.xla_packs import SHORT_ROW_ELEMENTS
from xla_optim.graph import Node, schedule
from xla_optim.tracing.program import Program
from xla_optim.xla_runtime import Builder, Computation, Op

TensorType: TypeAlias = tuple[torch.dtype, tuple[int, ...]]


class Ref(NamedTuple):
    """An input of the computation, or one row of it."""

    input: int
    row: int | None = None


class MemberRefs(NamedTuple):
    grad: Ref
    targets: tuple[Ref, ...]  # The parameter, its state tensors, and the gradient if it is written.
    scalars: tuple[Ref, ...]  # Empty while scalar state is on the host.
    first_index: int


class BatchRefs(NamedTuple):
    program: Program
    members: tuple[MemberRefs, ...]
    numbers: tuple[tuple[Node, int], ...]  # Options that are device tensors, and their inputs.


class Blueprint(NamedTuple):
    """Everything that a computation depends on. It holds no number that can change."""

    types: tuple[TensorType, ...]  # The last input is the vector of the host's results.
    written: int  # The first so many inputs are replaced by the outputs.
    batches: tuple[BatchRefs, ...]
    uniform: tuple[bool, ...]  # Which batches' members share one set of coefficients.


# No two builds hash alike, so replica threads must share one to share a compile.
lock = threading.Lock()


def computation(blueprint: Blueprint) -> Computation:
    with lock:
        return _build(blueprint)


@functools.lru_cache(maxsize=128)
def _build(blueprint: Blueprint) -> Computation:
    return _Assembly(blueprint).build()


def load(builder: Builder, op: Op, stored: TensorType, dtype: torch.dtype) -> Op:
    """An input in the dtype of the arithmetic. A complex one gains an axis of size 2."""
    if stored[0].is_complex:
        parts = [builder.op(name, op) for name in ("Real", "Imag")]
        parts = [builder.op("Reshape", part, sizes=[*stored[1], 1]) for part in parts]
        op = builder.op("ConcatInDim", *parts, dimension=len(stored[1]))
    return op if stored[0] is dtype else builder.convert(op, dtype)


def _leading_axis(members: int) -> list[int]:
    """A single member is not stacked."""
    return [members] if members > 1 else []


class _Assembly:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._types = blueprint, blueprint.types
        self._builder = Builder("xla_optim_update")
        self._op = self._builder.op
        # Last to first, as `xla_runtime.update` passes them.
        self._inputs = [self._builder.parameter(*stored) for stored in self._types[::-1]][::-1]
        self._outputs = self._inputs[: blueprint.written]
        self._new_rows: dict[int, dict[int, Op]] = defaultdict(dict)
        self._uploads_read = 0
        self._uploads = self._inputs[-1]
        if self._types[-1][0] is torch.int32:  # The bits of floats that torch_xla would narrow.
            self._uploads = self._builder.bitcast(self._uploads, torch.float32)
        is_long = any(dtype in (torch.int64, torch.float64) for dtype, _ in self._types)
        self._counter = torch.int64 if is_long else torch.int32

    def build(self) -> Computation:
        for batch, uniform in zip(self._blueprint.batches, self._blueprint.uniform, strict=True):
            coefficients = self._scalar_part(batch, uniform)
            for start, members in self._stacks(batch):
                self._tensor_part(batch.program, members, start, coefficients)
        for index, new in self._new_rows.items():
            rows = [
                new[row] if row in new else self._slice(self._inputs[index], row, 1)
                for row in range(self._types[index][1][0])
            ]
            self._outputs[index] = self._op("ConcatInDim", *rows, dimension=0)
        return self._builder.build(self._op("Tuple", *self._outputs))

    def _scalar_part(self, batch: BatchRefs, uniform: bool) -> dict[Node, Lowered]:
        program, count = batch.program, len(batch.members)
        lowering = Lowering(self._builder, program.dtype, rows=count, counter=self._counter)

        def as_value(vector: Op, node: Node) -> Lowered:
            if uniform:
                vector = self._op("Reshape", self._slice(vector, 0, 1), sizes=[])
            return Lowered(lowering.cast(vector, node.kind), (), not uniform)

        values = {}
        for node in program.uploads:
            length = 1 if uniform else count
            values[node] = as_value(self._slice(self._uploads, self._uploads_read, length), node)
            self._uploads_read += length
        for node, index in batch.numbers:
            number = self._op("Reshape", self._inputs[index], sizes=[])
            values[node] = Lowered(lowering.cast(number, node.kind), ())
        columns = list(zip(*(member.scalars for member in batch.members), strict=True))
        for node, refs in zip(program.scalars.values(), columns, strict=False):
            values[node] = as_value(
                self._read(refs, stacked=True, dtype=lowering.dtype_of(node.kind)), node
            )

        results = list(program.new_scalars.values())[: len(columns)]
        lowering.run(schedule([*program.coefficients, *results], values), values)
        for node, refs in zip(results, columns, strict=True):
            self._write(refs, lowering.expand(values[node], (), True), stacked=True)
        return values

    def _stacks(self, batch: BatchRefs) -> Iterator[tuple[int, tuple[MemberRefs, ...]]]:
        """Runs of members whose state is whole packs, which are updated as one tensor."""
        start, own = 0, slice(1, 1 + len(batch.program.tensors))
        while start < len(batch.members):
            state = batch.members[start].targets[own]
            is_first_row = state and state[0].row == 0 and batch.program.stackable
            size = self._types[state[0].input][1][0] if is_first_row else 1
            members = batch.members[start : start + size]
            columns = zip(*(member.targets[own] for member in members), strict=True)
            if not all(map(self._is_whole_pack, columns)):
                members = members[:1]
            yield start, members
            start += len(members)

    def _tensor_part(
        self,
        program: Program,
        members: tuple[MemberRefs, ...],
        start: int,
        coefficients: dict[Node, Lowered],
    ) -> None:
        every_output = range(len(program.outputs))
        values = self._load(program, members, start, coefficients)
        is_short = math.prod(values[program.param].shape) <= SHORT_ROW_ELEMENTS
        if len(members) == 1 or is_short or not program.param_follows_state:
            self._compute(program, members, values, every_output)
            return
        # Each parameter is updated where it lies, which saves copying it to the stack and back.
        self._compute(program, members, values, every_output[1:])
        for place, member in enumerate(members):
            own = self._load(program, (member,), start + place, coefficients)
            for node in program.outputs[1:]:
                new = values[node]
                own[node] = self._rows(new, place, 1) if new.stacked else new
            self._compute(program, (member,), own, every_output[:1])

    def _load(
        self,
        program: Program,
        members: tuple[MemberRefs, ...],
        start: int,
        coefficients: dict[Node, Lowered],
    ) -> dict[Node, Lowered]:
        """The members' inputs and coefficients. Those of several members are stacked."""
        stacked, lead = len(members) > 1, _leading_axis(len(members))
        params, *state = zip(*(member.targets for member in members), strict=True)
        grads = tuple(member.grad for member in members)
        values = {}
        for node, refs in zip(program.inputs, [params, grads, *state], strict=False):
            dtype, shape = self._type(refs[0])
            op = load(
                self._builder, self._read(refs, stacked), (dtype, (*lead, *shape)), program.dtype
            )
            values[node] = Lowered(op, (*shape, 2) if dtype.is_complex else shape, stacked)
        for node in program.coefficients:
            value = coefficients[node]
            values[node] = self._rows(value, start, len(members)) if value.stacked else value
        return values

    def _compute(
        self,
        program: Program,
        members: tuple[MemberRefs, ...],
        values: dict[Node, Lowered],
        outputs: range,
    ) -> None:
        """Adds to `values` what these of the program's outputs need, and writes them."""
        stacked, lead = len(members) > 1, _leading_axis(len(members))
        shape = values[program.param].shape
        lowering = Lowering(self._builder, program.dtype, shape, len(members), self._counter)
        if program.uses_index:
            values[program.index] = lowering.element_index(
                [m.first_index for m in members], stacked
            )
        lowering.run(schedule([program.outputs[index] for index in outputs], values), values)

        for index in outputs:
            value = values[program.outputs[index]]
            refs = tuple(member.targets[index] for member in members)
            new = lowering.expand(value, value.shape, stacked)
            dtype, shape = self._type(refs[0])
            if dtype.is_complex:
                new = self._as_complex(new, dtype, [*lead, *shape])
            self._write(refs, new, stacked)

    def _rows(self, value: Lowered, start: int, count: int) -> Lowered:
        """Some rows of a stacked value. A single one loses the leading axis."""
        sizes = [*_leading_axis(count), *value.shape]
        rows = self._op("Reshape", self._slice(value.op, start, count), sizes=sizes)
        return Lowered(rows, value.shape, count > 1)

    def _as_complex(self, pairs: Op, dtype: torch.dtype, sizes: list[int]) -> Op:
        real, imaginary = (
            self._builder.convert(
                self._op("Reshape", self._slice(pairs, part, 1, len(sizes)), sizes=sizes), dtype
            )
            for part in (0, 1)
        )
        return self._op("Add", real, self._op("Mul", imaginary, self._builder.constant(1j, dtype)))

    def _read(self, refs: tuple[Ref, ...], stacked: bool, dtype: torch.dtype | None = None) -> Op:
        if stacked and self._is_whole_pack(refs):
            return self._inputs[refs[0].input]
        # Scalars come with a dtype, and may be stored with one axis or none.
        dtype, shape = self._type(refs[0]) if dtype is None else (dtype, ())
        rows = []
        for index, row in refs:
            op = self._inputs[index] if row is None else self._slice(self._inputs[index], row, 1)
            op = op if self._types[index][0] is dtype else self._builder.convert(op, dtype)
            rows.append(self._op("Reshape", op, sizes=[1] * stacked + list(shape)))
        return self._op("ConcatInDim", *rows, dimension=0) if stacked else rows[0]

    def _write(self, refs: tuple[Ref, ...], new: Op, stacked: bool) -> None:
        if stacked and self._is_whole_pack(refs):
            self._outputs[refs[0].input] = self._builder.convert(new, self._type(refs[0])[0])
            return
        for place, ref in enumerate(refs):
            dtype, shape = self._type(ref)
            own = self._builder.convert(self._slice(new, place, 1) if stacked else new, dtype)
            if ref.row is None:
                self._outputs[ref.input] = self._op("Reshape", own, sizes=shape)
            else:
                self._new_rows[ref.input][ref.row] = self._op("Reshape", own, sizes=[1, *shape])

    def _is_whole_pack(self, refs: tuple[Ref, ...]) -> bool:
        index, row = refs[0]
        return row == 0 and refs == tuple(Ref(index, i) for i in range(self._types[index][1][0]))

    def _type(self, ref: Ref) -> TensorType:
        dtype, shape = self._types[ref.input]
        return dtype, shape if ref.row is None else shape[1:]

    def _slice(self, x: Op, start: int, length: int, dim: int = 0) -> Op:
        return self._op(
            "SliceInDim", x, start_index=start, limit_index=start + length, dimno=dim, stride=1
        )

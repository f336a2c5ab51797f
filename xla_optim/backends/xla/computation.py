"""Builds and caches the XLA computation that runs one phase for a set of parameters."""

import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch

from xla_optim.backends.xla import dealing
from xla_optim.backends.xla.lowering import Lowered, Lowering
from xla_optim.backends.xla.tuning import PACKED_ELEMENTS, Tuning
from xla_optim.compat.spmd import Tiling
from xla_optim.compat.xla_builder import Builder, Computation, XlaOp
from xla_optim.ir.graph import Kind, Level, Node, Total, schedule
from xla_optim.ir.matrices import Core, core_of, narrow_dtype
from xla_optim.ir.primitives import Combine, Op
from xla_optim.ir.program import Phase, Program, arguments_below

TensorType: TypeAlias = tuple[torch.dtype, tuple[int, ...]]
Values: TypeAlias = dict[Node, Lowered]


class Ref(NamedTuple):
    """One of a runner's tensors, or one row of it."""

    input: int
    row: int | None = None


class MemberRefs(NamedTuple):
    inputs: tuple[Ref, ...]  # As in `Program.inputs`.
    scalars: tuple[Ref, ...]  # Empty while scalar state is on the host.
    first_index: int


class Part(NamedTuple):
    """One batch's part in a computation."""

    program: Program
    phase: Phase
    members: tuple[MemberRefs, ...]
    # The options and global numbers that are device tensors, each with one input or one per set.
    device_numbers: tuple[tuple[Node, tuple[int, ...]], ...]
    # For each member, the number of the set of coefficients that it takes. Members share a set
    # by their group, and never because values happen to be equal, which would cost compiles.
    coefficient_sets: tuple[int, ...]
    scalars_agree: bool  # Whether the scalar state on the device is the same for all.
    tilings: tuple[Tiling, ...] = ()  # Under SPMD, the members' own, if the rule has products.


class Blueprint(NamedTuple):
    """Everything that a computation depends on. It holds no number that can change."""

    types: tuple[TensorType, ...]  # Of all inputs. The last holds the host's numbers and a 1.
    passed: tuple[int, ...]  # The inputs that the computation takes as operands.
    written: int  # How many of the first inputs the outputs replace. It is 0 in a measuring phase.
    parts: tuple[Part, ...]
    tuning: Tuning


# Two builds of one blueprint hash differently, so replica threads must share a build in order
# to share a compile.
lock = threading.Lock()


def computation(blueprint: Blueprint) -> Computation:
    with lock:
        return _build(blueprint)


@functools.lru_cache(maxsize=128)
def _build(blueprint: Blueprint) -> Computation:
    return _Assembly(blueprint).build()


@functools.lru_cache(maxsize=2048)
def scalar_nodes(program: Program, phase: Phase) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    """The new scalar state that the device stores, and the host's numbers that it needs."""
    stores = phase is program.update and program.scalars_on_device
    results = tuple(program.new_scalars.values()) if stores else ()
    read = arguments_below(Level.DEVICE, schedule([*phase.outputs, *results]))
    direct = [node for node in results if node.level is Level.HOST and node.op is not Op.CONST]
    return results, tuple(dict.fromkeys([*read, *direct]))


def load(builder: Builder, op: XlaOp, stored: TensorType, dtype: torch.dtype) -> Lowered:
    """An input in the dtype of the arithmetic. A complex one gains an axis of size 2."""
    kind, shape = stored
    if kind.is_complex:
        parts = [builder.op(name, op) for name in ("Real", "Imag")]
        parts = [builder.op("Reshape", part, sizes=[*shape, 1]) for part in parts]
        op, shape = builder.op("ConcatInDim", *parts, dimension=len(shape)), (*shape, 2)
    return Lowered(op if kind is dtype else builder.convert(op, dtype), shape)


@functools.lru_cache(maxsize=2048)
def _param_follows_state(program: Program) -> bool:
    """Whether the new parameter is an element-wise function of new state, and not of old."""
    new_param, *new_state = program.update.outputs
    old_state = {program.index, *program.tensors.values()}
    return program.elementwise and old_state.isdisjoint(schedule([new_param], new_state))


def _leading_axis(members: int) -> list[int]:
    """The size of a stack's first axis, which a single member does not have."""
    return [members] if members > 1 else []


class _Assembly:
    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._types = blueprint, blueprint.types
        self._builder = Builder("xla_optim_update" if blueprint.written else "xla_optim_measure")
        self._op = self._builder.op
        # The operands are declared last to first, as `xla_writes.record` passes them.
        self._inputs = {i: self._builder.parameter(*self._types[i]) for i in blueprint.passed[::-1]}
        self._outputs = [self._inputs[index] for index in range(blueprint.written)]
        self._new_rows: dict[int, dict[int, XlaOp]] = defaultdict(dict)
        self._terms: dict[Total, list[Lowered]] = defaultdict(list)
        self._uploads, self._uploads_read = self._inputs.get(len(self._types) - 1), 0
        if self._uploads and self._types[-1][0] is torch.int32:
            # Under XLA_USE_BF16 the floats come as integers, which torch_xla does not narrow.
            self._uploads = self._builder.bitcast(self._uploads, torch.float32)
        is_long = any(dtype in (torch.int64, torch.float64) for dtype, _ in self._types)
        self._counter = torch.int64 if is_long else torch.int32

    def build(self) -> Computation:
        for part in self._blueprint.parts:
            coefficients = self._coefficients(part)
            if not part.phase.totals and (core := core_of(part.program)):
                self._update_matrices(part, core, coefficients)
                continue
            for places in self._stacks(part):
                (self._measure if part.phase.totals else self._update)(part, places, coefficients)
        for index, new in self._new_rows.items():
            rows = [
                new[row] if row in new else self._slice(self._inputs[index], row, 1)
                for row in range(self._types[index][1][0])
            ]
            self._outputs[index] = self._stack(rows, self._types[index][1][1:])
        lowering = Lowering(self._builder, self._blueprint.parts[0].program.dtype)
        wide = self._blueprint.tuning.sums_wide
        totals = [lowering.total(x.combine, terms, wide=wide) for x, terms in self._terms.items()]
        return self._builder.build(self._op("Tuple", *self._outputs, *totals))

    def _coefficients(self, part: Part) -> Values:
        """Computes the coefficients, each as one number or as one for each set of them.

        It also writes the new scalar state, if that is on the device.
        """
        program, sets = part.program, max(part.coefficient_sets) + 1
        lowering = Lowering(self._builder, program.dtype, rows=sets, counter=self._counter)

        def as_value(vector: XlaOp, node: Node, *, varies: bool) -> Lowered:
            vector = vector if varies else self._op("Reshape", self._slice(vector, 0, 1), sizes=[])
            return Lowered(lowering.cast(vector, node.kind), (), varies)

        results, uploads = scalar_nodes(program, part.phase)
        values: Values = {}
        for node in uploads:
            vector = self._slice(self._uploads, self._uploads_read, sets)
            values[node] = as_value(vector, node, varies=sets > 1)
            self._uploads_read += sets
        for node, indices in part.device_numbers:
            sizes = [1] if indices[1:] else []
            numbers = [self._op("Reshape", self._inputs[index], sizes=sizes) for index in indices]
            numbers = [lowering.cast(number, node.kind) for number in numbers]
            joined = self._op("ConcatInDim", *numbers, dimension=0) if sizes else numbers[0]
            values[node] = Lowered(joined, (), bool(sizes))
        columns = list(zip(*(member.scalars for member in part.members), strict=True))
        for node, refs in zip(program.scalars.values(), columns, strict=False):
            if results or node in part.phase.nodes:
                vector = self._read(refs, stacked=True, dtype=lowering.dtype_of(node.kind))
                values[node] = as_value(vector, node, varies=not part.scalars_agree)

        lowering.run(schedule([*part.phase.coefficients, *results], values), values)
        each = Lowering(self._builder, program.dtype, rows=len(part.members))
        for node, refs in zip(results, columns, strict=False):
            new = each.expand(self._for_members(values[node], part.coefficient_sets), (), True)
            self._write(refs, new, stacked=True)
        return values

    def _stacks(self, part: Part) -> Iterator[range]:
        """Splits the members into runs. Those whose state fills packs are updated as one tensor."""
        start = 0
        while start < len(part.members):
            state = part.members[start].inputs[2:]
            is_first_row = state and state[0].row == 0
            size = self._types[state[0].input][1][0] if is_first_row else 1
            members = part.members[start : start + size]
            columns = zip(*(member.inputs[2:] for member in members), strict=True)
            size = size if all(map(self._is_whole_pack, columns)) else 1
            yield range(start, start + size)
            start += size

    def _measure(self, part: Part, places: range, coefficients: Values) -> None:
        values = self._load(part, places, coefficients)
        lowering = self._run(part, places, values, part.phase.outputs)
        for total, node in zip(part.phase.totals, part.phase.outputs, strict=True):
            shape = values[node].shape
            term = Lowered(
                lowering.expand(values[node], shape, len(places) > 1), shape, len(places) > 1
            )
            if (
                total.combine is Combine.LARGEST
                and self._type(part.members[places[0]].inputs[0])[0].is_complex
            ):
                squares = self._builder.reduce(
                    self._op("Square", term.op), "Add", part.program.dtype, [term.rank - 1]
                )
                term = Lowered(self._op("Sqrt", squares), shape[:-1], term.stacked)
            self._terms[total].append(term)

    def _update(self, part: Part, places: range, coefficients: Values) -> None:
        program, outputs = part.program, part.phase.outputs
        every_output = range(len(outputs))
        if len(set(part.coefficient_sets[places.start : places.stop])) > 2 and self._uploads:
            part, places, coefficients = self._with_own_coefficients(part, places, coefficients)
        values = self._load(part, places, coefficients)
        values = self._with_conditions_as_bits(part, values) if len(places) == 1 else values
        is_long = math.prod(self._shape(part, places)) > self._blueprint.tuning.in_place_above
        if len(places) == 1 or not (is_long and _param_follows_state(program)):
            self._compute(part, places, values, every_output)
            return
        # Each parameter is updated where it lies, which saves copying it to the stack and back.
        self._compute(part, places, values, every_output[1:])
        for row, place in enumerate(places):
            alone = range(place, place + 1)
            own = self._load(part, alone, coefficients, state=False)
            for node in outputs[1:]:
                new = values[node]
                own[node] = self._rows(new, row, 1) if new.stacked else new
            self._compute(part, alone, own, every_output[:1])

    def _update_matrices(self, part: Part, core: Core, coefficients: Values) -> None:
        """Stacks equal matrices for their core, and does the element-wise work one by one."""
        elements, limit = (
            math.prod(self._shape(part, range(1))),
            self._blueprint.tuning.batched_elements,
        )
        alike: dict[Tiling | None, list[int]] = defaultdict(list)
        for place in range(len(part.members)):
            alike[part.tilings[place] if part.tilings else None].append(place)
        for tiling, places in alike.items():
            size = dealing.members_per_stack(tiling, core.copies, elements, limit)
            for start in range(0, len(places), size):
                alone = [range(place, place + 1) for place in places[start : start + size]]
                each = {own: self._load(part, own, coefficients) for own in alone}
                if len(alone) > 1 or (tiling and core.copies > 1):
                    self._run_core(part, core, each, coefficients, tiling)
                for own, values in each.items():
                    self._compute(part, own, values, range(len(part.phase.outputs)))

    def _run_core(
        self,
        part: Part,
        core: Core,
        each: dict[range, Values],
        coefficients: Values,
        tiling: Tiling | None,
    ) -> None:
        """Adds the core's results to each member's values."""
        rows, tilings = dealing.deal(tiling, len(each), core.copies) if tiling else (len(each), [])
        for own, values in each.items():
            self._run(part, own, values, core.taken)
        padded = [*each, *[next(reversed(each))] * (rows - len(each))]
        shape = self._shape(part, padded[0])
        lowering = Lowering(self._builder, part.program.dtype, shape, rows, self._counter)
        sets = [part.coefficient_sets[own.start] for own in padded]
        stacked = {x: self._for_members(coefficients[x], sets) for x in part.phase.coefficients}
        for node in core.taken:
            column = [each[own][node] for own in padded]
            stacked[node] = lowering.stack(column, narrow_dtype(node), tilings)
        lowering.run(schedule(core.given, stacked), stacked)
        for node in core.given:
            whole = stacked[node]
            whole = lowering.moved(whole, narrow_dtype(node), tilings[::-1]) if tilings else whole
            for row, values in enumerate(each.values()):
                values[node] = self._rows(whole, row, 1)

    def _with_conditions_as_bits(self, part: Part, values: Values) -> Values:
        """Passes a kernel's conditions as the bits of one operand, if it would have too many."""
        op, builder, phase = self._op, self._builder, part.phase
        conditions = [node for node in phase.coefficients if node.kind is Kind.BOOL][:31]
        operands = len(phase.coefficients) + len(part.program.inputs)
        if operands <= self._blueprint.tuning.most_operands or len(conditions) < 2:
            return values
        if not (part.program.elementwise and part.program.param in values):
            return values
        shape = values[part.program.param].shape
        if math.prod(shape) <= PACKED_ELEMENTS:
            return values
        bits = [builder.constant(1 << place, torch.int32) for place in range(len(conditions))]
        zero = builder.constant(0, torch.int32)
        terms = (
            op("Select", values[x].op, bit, zero) for x, bit in zip(conditions, bits, strict=True)
        )
        word = functools.reduce(functools.partial(op, "Or"), terms)
        word = op("Or", Lowering(builder, part.program.dtype, shape).blind_zero(False), word)
        return values | {
            node: Lowered(op("Ne", op("And", word, bit), zero), shape)
            for node, bit in zip(conditions, bits, strict=True)
        }

    def _with_own_coefficients(
        self, part: Part, places: range, coefficients: Values
    ) -> tuple[Part, range, Values]:
        """Copies a stack's coefficients into a table of its own, and numbers its members from 0.

        If each stack sliced the common vector at its own offset, no two kernels would be equal,
        and XLA would compile every one. Dividing the table by a 1 that is known only at run time
        keeps XLA from fusing the copy, and with it the offsets, back into the kernels.
        """
        count, own = len(places), slice(places.start, places.stop)
        lowering = Lowering(self._builder, part.program.dtype, counter=self._counter)
        varying = [node for node in part.phase.coefficients if coefficients[node].stacked]
        if not varying:
            return part, places, coefficients
        columns = [
            self._for_members(coefficients[node], part.coefficient_sets[own]).op for node in varying
        ]
        table = self._op(
            "ConcatInDim", *(lowering.cast(x, Kind.FLOAT) for x in columns), dimension=0
        )
        one = self._slice(self._uploads, self._types[-1][1][0] - 1, 1)
        table = self._op("Div", table, self._op("Reshape", one, sizes=[]))
        sliced = {
            node: Lowered(lowering.cast(self._slice(table, i * count, count), node.kind), (), True)
            for i, node in enumerate(varying)
        }
        alone = part._replace(members=part.members[own], coefficient_sets=tuple(range(count)))
        return alone, range(count), coefficients | sliced

    def _load(
        self, part: Part, places: range, coefficients: Values, *, state: bool = True
    ) -> Values:
        """The members' inputs and coefficients. Those of several members are stacked."""
        stacked, lead = len(places) > 1, _leading_axis(len(places))
        columns = zip(*(part.members[place].inputs for place in places), strict=True)
        values = {}
        for node, refs in zip(part.program.inputs[: None if state else 2], columns, strict=False):
            if node in part.phase.nodes:
                dtype, shape = self._type(refs[0])
                op = self._read(
                    refs,
                    stacked,
                    dtype=part.program.dtype if node is part.program.grad else None,
                    shape=shape,
                )
                loaded = load(self._builder, op, (dtype, (*lead, *shape)), part.program.dtype)
                values[node] = Lowered(loaded.op, loaded.shape[len(lead) :], stacked)
        sets = part.coefficient_sets[places.start : places.stop]
        for node in part.phase.coefficients:
            values[node] = self._for_members(coefficients[node], sets)
        return values

    def _for_members(self, value: Lowered, sets: Sequence[int]) -> Lowered:
        """Picks the members' sets out of a coefficient. Members of one set get a single number."""
        if not value.stacked:
            return value
        if len(set(sets)) == 1 or list(sets) == list(range(sets[0], sets[0] + len(sets))):
            return self._rows(value, sets[0], len(set(sets)))
        runs = [
            self._op("Broadcast", self._rows(value, own, 1).op, sizes=[len(list(run))])
            for own, run in itertools.groupby(sets)
        ]
        return Lowered(self._op("ConcatInDim", *runs, dimension=0), (), True)

    def _shape(self, part: Part, places: range) -> tuple[int, ...]:
        dtype, shape = self._type(part.members[places[0]].inputs[0])
        return (*shape, 2) if dtype.is_complex else shape

    def _run(self, part: Part, places: range, values: Values, wanted: Sequence[Node]) -> Lowering:
        program, shape = part.program, self._shape(part, places)
        lowering = Lowering(self._builder, program.dtype, shape, len(places), self._counter)
        if part.phase.uses_index:
            first = [part.members[place].first_index for place in places]
            values[program.index] = lowering.element_index(first, len(places) > 1)
        lowering.run(schedule(wanted, values), values)
        return lowering

    def _compute(self, part: Part, places: range, values: Values, outputs: range) -> None:
        """Computes and writes the chosen outputs of the update, and adds its work to `values`."""
        program, stacked = part.program, len(places) > 1
        lowering = self._run(part, places, values, [part.phase.outputs[i] for i in outputs])
        for index in outputs:
            value, source = (
                values[part.phase.outputs[index]],
                program.inputs.index(program.targets[index]),
            )
            refs = tuple(part.members[place].inputs[source] for place in places)
            new = lowering.expand(value, value.shape, stacked)
            dtype, shape = self._type(refs[0])
            if dtype.is_complex:
                new = self._as_complex(new, dtype, [*_leading_axis(len(places)), *shape])
            self._write(refs, new, stacked)

    def _rows(self, value: Lowered, start: int, count: int) -> Lowered:
        """Some rows of a stacked value. A single one loses the leading axis."""
        sizes = [*_leading_axis(count), *value.shape]
        rows = self._op("Reshape", self._slice(value.op, start, count), sizes=sizes)
        return Lowered(rows, value.shape, count > 1)

    def _as_complex(self, pairs: XlaOp, dtype: torch.dtype, sizes: list[int]) -> XlaOp:
        real, imaginary = (
            self._builder.convert(
                self._op("Reshape", self._slice(pairs, part, 1, len(sizes)), sizes=sizes), dtype
            )
            for part in (0, 1)
        )
        return self._op("Add", real, self._op("Mul", imaginary, self._builder.constant(1j, dtype)))

    def _read(
        self,
        refs: tuple[Ref, ...],
        stacked: bool,
        dtype: torch.dtype | None = None,
        shape: tuple[int, ...] = (),
    ) -> XlaOp:
        """One tensor or a stack of several, which is converted to `dtype` if theirs differ."""
        if stacked and self._is_whole_pack(refs):
            return self._inputs[refs[0].input]
        is_mixed = len({self._types[ref.input][0] for ref in refs}) > 1
        rows = []
        for index, row in refs:
            op = self._inputs[index] if row is None else self._slice(self._inputs[index], row, 1)
            op = self._builder.convert(op, dtype) if is_mixed and dtype else op
            rows.append(op)
        return self._stack(rows, shape) if stacked else self._op("Reshape", rows[0], sizes=shape)

    def _stack(self, rows: list[XlaOp], shape: tuple[int, ...]) -> XlaOp:
        is_flat = math.prod(shape[-1:]) < self._blueprint.tuning.joins_flat_below
        sizes = [math.prod(shape)] if is_flat else [1, *shape]
        joined = self._op(
            "ConcatInDim", *(self._op("Reshape", x, sizes=sizes) for x in rows), dimension=0
        )
        return self._op("Reshape", joined, sizes=[len(rows), *shape])

    def _write(self, refs: tuple[Ref, ...], new: XlaOp, stacked: bool) -> None:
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

    def _slice(self, x: XlaOp, start: int, length: int, dim: int = 0) -> XlaOp:
        return self._op(
            "SliceInDim", x, start_index=start, limit_index=start + length, dimno=dim, stride=1
        )

"""Lists of tensors through torch's `_foreach_` ops, a bounded number of elements at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from xla_optim.backends.batch import Batch, GlobalNumbers, Operands, Step
from xla_optim.backends.eager import stacks
from xla_optim.backends.eager.joined import Joined
from xla_optim.backends.eager.listing import Instruction, Listing, Merged, execute, listing
from xla_optim.backends.in_place import InPlaceRunner, is_idle, obstacle_to_lists
from xla_optim.backends.protocol import Backend, PartialTotals, Runner
from xla_optim.backends.scalars import Values, for_member
from xla_optim.compat.tensors import as_real, element_index
from xla_optim.ir import interpreter
from xla_optim.ir.graph import Kind, Node, Total
from xla_optim.ir.matrices import FromCore, collapsed
from xla_optim.ir.primitives import SHAPED, Op
from xla_optim.ir.program import Phase

# A chunk's size in elements. On CPU its temporaries must stay in the cache. On accelerators it is
# larger, because launches cost more there than memory does.
_CPU_CHUNK_PER_THREAD = 2**19
_ACCELERATOR_CHUNK = 2**23

_UNARY = frozenset({Op.NEG, Op.ABS, Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.FLOOR, Op.SIGN})
_COMMUTATIVE = frozenset({Op.ADD, Op.MUL, Op.MAXIMUM, Op.MINIMUM})
_BINARY = _COMMUTATIVE | {Op.SUB, Op.DIV, Op.POW}
_ON_LISTS = _UNARY | _BINARY | {Op.LERP, Op.CONST}


class ForeachBackend(Backend):
    name = "foreach"

    def obstacle(self, batch: Batch) -> str | None:
        return obstacle_to_lists(batch)

    def runners(
        self, batches: Sequence[Batch], step: Step, *, compiling: bool
    ) -> list[Runner[Operands]]:
        return [ForeachRunner(batch, step) for batch in batches]


class Piece(NamedTuple):
    place: int  # The member that it is all or part of.
    tensors: list[Tensor]  # The parameter first.
    offset: int  # Where it starts among the member's elements.


def chunks(pieces: Iterable[Piece], device: torch.device, *, split: bool) -> Iterator[list[Piece]]:
    """Gathers small tensors, and with `split` cuts up large ones."""
    on_cpu = device.type == "cpu"
    limit = _CPU_CHUNK_PER_THREAD * torch.get_num_threads() if on_cpu else _ACCELERATOR_CHUNK
    chunk: list[Piece] = []
    size = 0
    for piece in pieces:
        count = piece.tensors[0].numel()
        if split and count > limit and all(t.is_contiguous() for t in piece.tensors):
            parts = zip(*(t.view(-1).split(limit) for t in piece.tensors), strict=True)
            for number, part in enumerate(parts):
                yield [Piece(piece.place, list(part), number * limit)]
            continue
        if chunk and size + count > limit:
            yield chunk
            chunk, size = [], 0
        chunk.append(piece)
        size += count
    if chunk:
        yield chunk


class ForeachRunner(InPlaceRunner):
    def __init__(self, batch: Batch, step: Step) -> None:
        is_dense = batch.traits.dense and batch.traits.state_follows and not batch.dtype.is_complex
        self.walks_memory = batch.program.elementwise and is_dense
        program = collapsed(batch.program)
        super().__init__(batch, step, program)
        cores = (node.attr for node in program.update.body if isinstance(node.attr, FromCore))
        self._source: FromCore | None = next(cores, None)
        self._joined = Joined(batch) if self.walks_memory else None
        phases = {depth: batch.program.measures[depth] for depth in self._measuring}
        self._by_element = {
            depth: terms
            for depth, phase in phases.items()
            if self.walks_memory and (terms := _element_terms(phase))
        }

    def measure(self, bound: Operands, global_numbers: GlobalNumbers, depth: int) -> PartialTotals:
        if depth not in self._by_element or is_idle(bound):
            return super().measure(bound, global_numbers, depth)
        scalars, total, dtype = self._measuring[depth], self._platform.total, self._program.dtype
        values, by_element = scalars.evaluate(bound, global_numbers), self._by_element[depth]
        parts: dict[Total, list[Tensor]] = defaultdict(list)
        for chunk in self._chunks(bound, values, by_element):
            results, _ = self._run(chunk, _columns_of(chunk), values, by_element)
            for name, terms in zip(by_element.totals, results, strict=True):
                parts[name].append(total(name.combine, terms, dtype))
        phase = self._program.measures[depth]
        for name, node in zip(phase.totals, phase.outputs, strict=True):
            if node.dims is not None:  # One number for each member, however it is cut into chunks.
                number = scalars.on_device(node.args[0], values[node.args[0]])
                numbers = number.expand(len(self._params))
                parts[name] += bound.only_present(numbers) if bound.present else [numbers]
        return [(name, total(name.combine, terms, dtype)) for name, terms in parts.items()]

    def _launch(self, operands: Operands, values: Values) -> None:
        for chunk in self._chunks(operands, values, self._program.update):
            self._update(chunk, values)

    def _chunks(self, operands: Operands, values: Values, phase: Phase) -> Iterator[list[Piece]]:
        rows = self._rows(operands)
        if self._batch.dtype.is_complex:
            rows = [list(map(as_real, row)) for row in rows]
        present = operands.present
        for places in self._with_equal_coefficients(values, phase):
            pieces = [Piece(i, rows[i], 0) for i in places if not present or present[i]]
            if self._source and (size := self._stack_size(self._source)):
                yield from (pieces[i : i + size] for i in range(0, len(pieces), size))
            else:
                yield from chunks(pieces, self._batch.device, split=self._program.elementwise)

    def _stack_size(self, source: FromCore) -> int | None:
        """Ranks must agree on it, whatever their shards. On the CPU, the usual chunks will do."""
        if source.exchange:
            return int(source.exchange.members_per_stack)
        elements = max(1, self._params[0].numel())
        return None if self._params[0].is_cpu else max(1, stacks.STACK_ELEMENTS // elements)

    def _with_equal_coefficients(self, values: Values, phase: Phase) -> Iterable[Iterable[int]]:
        """The members, grouped so that each host coefficient is one Python number."""
        found = (values[node] for node in phase.coefficients)
        vectors = [value.tolist() for value in found if isinstance(value, np.ndarray)]
        if not vectors:
            return [range(len(self._params))]
        groups: dict[tuple[float, ...], list[int]] = defaultdict(list)
        for place, row in enumerate(zip(*vectors, strict=True)):
            groups[row].append(place)
        return groups.values()

    def _run(
        self, chunk: list[Piece], columns: list[list[Tensor]], values: Values, phase: Phase
    ) -> tuple[list[list[Tensor]], Joined | None]:
        """The phase's outputs. If the pieces were joined, each is one tensor for all of them."""
        program, members = self._program, self._batch.members
        coefficients = [
            [values[node][piece.place] for piece in chunk]
            if isinstance(values[node], Tensor) and values[node].ndim
            else for_member(node, values[node], chunk[0].place)
            for node in phase.coefficients
        ]
        code = listing(program, phase, coefficients, merge=True)
        is_slow = len(chunk) > 1 and _goes_one_by_one(code, columns, coefficients, program.dtype)
        joined = self._joined if is_slow else None
        index = None
        if joined:
            columns, coefficients = joined.inputs(columns, coefficients)
            index = [joined.index([x.place for x in chunk])] if phase.uses_index else None
        elif phase.uses_index:
            firsts = (members[x.place].indices(x.offset, x.tensors[0]) for x in chunk)
            index = list(map(element_index, columns[-1], firsts))
        inputs = [_as_dtype(column, program.dtype) for column in columns]
        machine = _ListOps(inputs, [index, *coefficients], program.dtype, writes=not phase.totals)
        return machine.run(code), joined

    def _update(self, chunk: list[Piece], values: Values) -> None:
        columns = _columns_of(chunk)
        results, joined = self._run(chunk, columns, values, self._program.update)
        targets = columns[: len(results)]
        if joined:
            for target, result in zip(targets, results, strict=True):
                joined.scatter(result[0], target)
            return
        # An in-place op may have left a result in another target, which is about to be overwritten.
        results = [
            [t.clone() for t in result]
            if result is not target and any(result is other for other in targets)
            else result
            for target, result in zip(targets, results, strict=True)
        ]
        for target, result in zip(targets, results, strict=True):
            if result is not target:
                torch._foreach_copy_(target, result)


def _columns_of(chunk: list[Piece]) -> list[list[Tensor]]:
    return list(map(list, zip(*(piece.tensors for piece in chunk), strict=True)))


def _element_terms(phase: Phase) -> Phase | None:
    """The totals whose terms have the parameter's shape, if all others add up a coefficient."""
    pairs = list(zip(phase.outputs, phase.totals, strict=True))
    shaped = {total: node for node, total in pairs if node.dims is None}
    others = [node for node, total in pairs if total not in shaped]
    if shaped and all(x.op is Op.FULL and x.args[0] in phase.coefficients for x in others):
        return Phase(tuple(shaped.values()), tuple(shaped))
    return None


def _goes_one_by_one(
    code: Listing, columns: list[list[Tensor]], coefficients: list[Any], dtype: torch.dtype
) -> bool:
    """Whether `_foreach_` ops would leave something to be launched for each tensor."""
    return (
        any(column[0].dtype is not dtype for column in columns)
        or any(isinstance(x, list | Tensor) for x in coefficients)
        or any(node.op not in _ON_LISTS for node, _, _ in code.instructions)
    )


def _as_dtype(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return tensors if tensors[0].dtype is dtype else [t.to(dtype) for t in tensors]


class _ListOps:
    """Applies each instruction to all of a chunk's pieces, in as few launches as it can.

    A register holds a list with one tensor for each piece, or one number for them all.
    """

    def __init__(
        self, inputs: list[list[Tensor]], others: list[Any], dtype: torch.dtype, *, writes: bool
    ) -> None:
        self._registers: list[Any] = [*inputs, *others]
        self._params, self._dtype = inputs[0], dtype
        # An update may overwrite all inputs but the gradients.
        self._read_only = range(len(inputs) - 1 if writes else 0, len(self._registers))
        self._from_core: list[Sequence[Tensor]] = []

    def run(self, code: Listing) -> list[list[Tensor]]:
        execute(code, self._registers, self._apply)
        return [self._registers[register] for register in code.outputs]

    def _apply(self, instruction: Instruction) -> Any:
        node, args, _ = instruction
        if node.op is Op.CONST:
            return node.attr
        values = [self._registers[i] for i in args]
        if isinstance(node.attr, FromCore):
            self._from_core = self._from_core or stacks.results_of(node.attr, values, self._dtype)
            return list(self._from_core[node.attr.place])
        return (
            self._stacked(node, values)
            or self._foreach(instruction, values)
            or self._one_by_one(node, values)
        )

    def _stacked(self, node: Node, values: list[Any]) -> list[Tensor] | None:
        """An op on one number for each piece, such as its norm, as one op on a vector."""
        is_special = node.op in SHAPED or node.op is Op.FULL or isinstance(node.attr, Merged)
        if is_special or len(self._params) < 4 or list not in map(type, values):
            return None
        if any(n.dims != () for n in (node, *node.args)):
            return None
        stacked = [torch.stack(v) if isinstance(v, list) else v for v in values]
        return list(interpreter.on_torch(node, stacked, self._params[0], self._dtype).unbind())

    def _foreach(self, instruction: Instruction, values: list[Any]) -> Any:
        """One call for the whole list, in place where the first argument is not needed again."""
        node, op, name = instruction.node, instruction.node.op, instruction.node.op.name.lower()
        if op is Op.NORM and node.attr is None:
            return list(torch._foreach_norm(values[0]))
        if node.kind is not Kind.FLOAT or not values:
            return None
        merged = isinstance(node.attr, Merged)
        # The first argument has to be a list, and is best one that may be overwritten.
        swap = op in _COMMUTATIVE and not merged and not self._reusable(instruction, 0)
        swap = swap and (not isinstance(values[0], list) or self._reusable(instruction, 1))
        first, *rest = reversed(values) if swap else values
        options = {}
        if not isinstance(first, list):
            return None
        if merged:
            name, options = node.attr.function, node.attr.keyword(rest.pop(0))
        elif op in _BINARY or (op is Op.LERP and self._ends_are_full_lists(node, values)):
            if isinstance(rest[-1], Tensor) and op not in (Op.MUL, Op.DIV):
                rest[-1] = [rest[-1]] * len(first)  # torch would read a bare tensor back.
        elif op not in _UNARY:
            return None
        if self._reusable(instruction, int(swap)):
            getattr(torch, f"_foreach_{name}_")(first, *rest, **options)
            return first
        # On CPU `_foreach_` ops are loops anyway, and fresh memory costs more than the op.
        is_loop = self._params[0].is_cpu and op in (Op.SUB, Op.DIV) and not merged
        if is_loop and self._reusable(instruction, 1):
            for a, b in zip(first, rest[0], strict=True):
                getattr(torch, name)(a, b, out=b)
            return rest[0]
        return list(getattr(torch, f"_foreach_{name}")(first, *rest, **options))

    @staticmethod
    def _ends_are_full_lists(node: Node, values: list[Any]) -> bool:
        return all(isinstance(values[i], list) and node.args[i].dims == node.dims for i in (0, 1))

    def _reusable(self, instruction: Instruction, position: int) -> bool:
        """Whether the result may overwrite this argument."""
        node, args, dead = instruction
        register = args[position]
        return (
            register in dead
            and register not in self._read_only
            and isinstance(self._registers[register], list)
            and node.args[position].dims == node.dims
        )

    def _one_by_one(self, node: Node, values: list[Any]) -> list[Tensor]:
        rows = [
            [v[i] if isinstance(v, list) else v for v in values] for i in range(len(self._params))
        ]
        results = [
            interpreter.on_torch(node, row, param, self._dtype)
            for row, param in zip(rows, self._params, strict=True)
        ]
        # Later ops may write to any result, so none may be a view.
        return [t.clone() for t in results] if node.op in interpreter.VIEW_OPS else results

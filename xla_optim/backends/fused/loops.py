"""A program as a sequence of loops, which both kinds of generated kernel run.

A loop walks some of the parameter's axes, merged into at most three. A value with fewer axes than
its reader, such as a row's norm, is computed by an earlier loop and waits in scratch memory.
"""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from xla_optim.backends.fused.axes import Axes, Unfusable, axes_of
from xla_optim.ir.graph import Kind, Node, schedule
from xla_optim.ir.primitives import REDUCTIONS, Op
from xla_optim.ir.program import Phase, Program

RANK = 3
# A kernel reads a row of integers for each parameter, called its slots: the index of its first
# element, the address of its elements' order in memory, the addresses of the parameter and its
# state, and offsets into scratch memory. Gradients move, so each step passes their addresses anew.
FIRST_INDEX, ORDER, FIRST_TENSOR, GRADIENT = 0, 1, 2, -1
ABSENT = -1  # In place of a gradient's address. The loops then leave that parameter out.

Spans = tuple[bool, ...]  # Which of a loop's three axes a tensor has.


class Memory(NamedTuple):
    slot: int
    dtype: torch.dtype
    axes: Axes
    is_scratch: bool = False


class Reduction(NamedTuple):
    """Each tile leaves partial results, which are then folded in order."""

    how: str  # "sum", "norm", "max" or "largest".
    term: Node
    partials: Memory
    result: Memory


@dataclass(eq=False)
class Loop:
    stores: list[tuple[Node, Memory]] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    loads: list[tuple[Node, Memory]] = field(default_factory=list)
    body: list[Node] = field(default_factory=list)
    merged: tuple[Axes, ...] = ()  # For each of the loop's axes, the parameter's that it joins.

    def spans(self, memory: Memory) -> Spans:
        return tuple(bool(axes) and axes[0] in memory.axes for axes in self.merged)

    @property
    def rank(self) -> int:
        return max(1, sum(map(bool, self.merged)))

    @property
    def memories(self) -> list[Memory]:
        own = [memory for _, memory in (*self.loads, *self.stores)]
        return list(dict.fromkeys([*own, *(x.partials for x in self.reductions)]))

    def uses(self, op: Op) -> bool:
        return any(node.op is op for node in self.body)


class Nest:
    """The loops of one phase, in order."""

    def __init__(self, program: Program, phase: Phase, grad_dtype: torch.dtype) -> None:
        self.dtype, self._axes = program.dtype, axes_of(program, phase)
        # Constants such as a row's length become coefficients, so that shapes share one build.
        numbers = (x for x in phase.body if x.op is Op.CONST and x.kind is Kind.FLOAT)
        self.coefficients = (*phase.coefficients, *(numbers if program.param.dims else ()))
        stored = {program.param: program.param_dtype}
        stored |= {node: program.stored_as(key) for key, node in program.tensors.items()}
        self._in_memory = {
            node: Memory(slot, dtype, self._axes[node])
            for slot, (node, dtype) in enumerate(stored.items(), start=FIRST_TENSOR)
        }
        self._in_memory[program.grad] = Memory(GRADIENT, grad_dtype, self._axes[program.grad])
        self.slots = FIRST_TENSOR + len(stored)
        self.scratch: list[Memory] = []
        self._spilled: dict[Node, Memory] = {}
        self._loops: dict[tuple[int, Axes], Loop] = defaultdict(Loop)

        stages = self._stage(phase)
        self.totals = [
            self._reduce(total.combine.name.lower(), term, stages[term], ())
            for total, term in zip(phase.totals, phase.outputs, strict=False)
        ]
        # Earlier loops read the old state, so only the last ones write, the widest first.
        last = max(stages.values()) + 1
        for target, node in zip(program.targets, phase.outputs, strict=False):
            if not phase.totals and node is not target:
                self._loops[last, self._axes[node]].stores.append((node, self._in_memory[target]))
        order = sorted(self._loops, key=lambda key: (key[0], -len(key[1])))
        self.loops = [self._complete(self._loops[key], key[1]) for key in order]
        # Tensors of the parameter's shape share its layout, so a flat loop may take any order.
        others = [x for x in program.tensors.values() if x.dims != program.param.dims]
        self.needs_row_major = any(map(self._axes.get, others)) or any(
            loop.rank > 1 or loop.uses(Op.IOTA) for loop in self.loops
        )

    def _stage(self, phase: Phase) -> dict[Node, int]:
        """Counts the loops that each tensor waits for, and adds the reductions and spills."""
        stages: dict[Node, int] = {}
        for node in filter(self._axes.__contains__, phase.nodes):
            stages[node] = 0
            for arg in filter(self._axes.__contains__, node.args):
                stage, is_across = stages[arg], self._axes[arg] != self._axes[node]
                if is_across and node.op in REDUCTIONS:
                    result = self._reduce(node.op.name.lower(), arg, stage, self._axes[node])
                    self._in_memory[node], stage = result, stage + 1
                elif is_across and arg not in self._in_memory:
                    self._spill(arg, stage)
                    stage += 1
                stages[node] = max(stages[node], stage)
        return stages

    def _new_scratch(self, dtype: torch.dtype, axes: Axes) -> Memory:
        self.scratch.append(Memory(self.slots, dtype, axes, is_scratch=True))
        self.slots += 1
        return self.scratch[-1]

    def _reduce(self, how: str, term: Node, stage: int, kept: Axes) -> Memory:
        # Over a whole tensor, a sum in float32 would lose digits, and its squares may overflow.
        dtype = torch.float64 if how in ("sum", "norm") and not kept else self.dtype
        partials, result = self._new_scratch(dtype, kept), self._new_scratch(self.dtype, kept)
        self._loops[stage, self._axes[term]].reductions.append(
            Reduction(how, term, partials, result)
        )
        return result

    def _spill(self, node: Node, stage: int) -> None:
        """Keeps a value in scratch memory, for a loop over other axes."""
        if node.kind not in (Kind.FLOAT, Kind.BOOL):
            raise Unfusable("the rule broadcasts whole numbers")
        if node not in self._spilled:
            self._spilled[node] = self._new_scratch(self.dtype, self._axes[node])
            self._loops[stage, self._axes[node]].stores.append((node, self._spilled[node]))

    def _complete(self, loop: Loop, axes: Axes) -> Loop:
        at_hand = {node: x for node, x in self._spilled.items() if x.axes != axes} | self._in_memory
        roots = [*(node for node, _ in loop.stores), *(x.term for x in loop.reductions)]
        loop.body = schedule(roots, {*at_hand, *self.coefficients})
        read = dict.fromkeys([*(arg for node in loop.body for arg in node.args), *roots])
        loop.loads = [(node, at_hand[node]) for node in read if node in at_hand]
        memories = loop.memories
        runs = itertools.groupby(axes, lambda axis: [axis in x.axes for x in memories])
        merged = [tuple(run) for _, run in runs]
        if len(merged) > RANK:
            raise Unfusable("the rule treats more than three of the parameter's axes differently")
        loop.merged = (*[()] * (RANK - len(merged)), *merged)
        return loop


@functools.lru_cache(maxsize=1024)
def nests_of(program: Program, grad_dtype: torch.dtype) -> tuple[Nest, ...]:
    """One nest for each phase. It raises `Unfusable` if loops cannot run the program."""
    return tuple(Nest(program, phase, grad_dtype) for phase in program.phases)

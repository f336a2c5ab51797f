"""Rewrites a program for one rank's shard, and cuts it where a reduction spans several ranks.

Each cut becomes a small tensor that the program takes as state. A stage writes this rank's share
of it, a collective completes it, and later stages read it. So every stage is an ordinary program.
"""

import dataclasses
import functools
from typing import NamedTuple

from xla_optim.backends.fused.axes import Unfusable, labels_of
from xla_optim.compat.dtensors import Labels, Layout
from xla_optim.ir.graph import Dims, Kind, Level, Node, Total, Value, apply, schedule, tensor_op
from xla_optim.ir.matrices import Core, FromCore, collapsed
from xla_optim.ir.primitives import REDUCTIONS, Op
from xla_optim.ir.program import Phase, Program
from xla_optim.step.sharded.dealing import Exchange


class Cut(NamedTuple):
    key: str
    dims: Dims
    stage: int
    mesh_dims: tuple[int, ...]
    how: str  # "SUM" or "MAX".


class LocalProgram(NamedTuple):
    stages: list[Program]  # The last one measures the totals, and updates.
    cuts: list[Cut]
    iotas: dict[str, tuple[Dims, Labels]]  # State that numbers the elements of a smaller tensor.
    totals: dict[Total, tuple[int, ...]]  # The mesh's dimensions over which the terms differ.


@functools.lru_cache(maxsize=4096)
def localized(program: Program, layout: Layout, *, is_empty: bool) -> LocalProgram | None:
    """None if the program needs whole tensors. That is so on every rank or on none."""
    try:
        return _Rewriter(collapsed(program), layout, is_empty).result()
    except Unfusable:
        return None


class _Rewriter:
    def __init__(self, program: Program, layout: Layout, is_empty: bool) -> None:
        self._program, self._layout, self._is_empty = program, layout, is_empty
        self._labels = {
            k: x for phase in program.phases for k, x in labels_of(program, phase).items()
        }
        self._box = layout.box(program.param.dims) if program.param.dims else ()
        if layout.cutting([i for i, size in enumerate(program.param.dims or ()) if size == 1]):
            raise Unfusable("no tensor follows an axis of size 1")
        self._cuts: list[Cut] = []
        self._shares: dict[str, Node] = {}
        self._added: dict[str, Node] = {}
        self._iotas: dict[str, tuple[Dims, Labels]] = {}
        self._new: dict[Node, Node] = {}

    def result(self) -> LocalProgram:
        program, measured = self._program, self._program.measures.values()
        totals = {
            total: self._cutting(term)
            for phase in measured
            for total, term in zip(phase.totals, phase.outputs, strict=True)
        }
        if program.elementwise:
            return LocalProgram([program], [], {}, totals)
        measures = {depth: self._phase(phase) for depth, phase in program.measures.items()}
        if self._cuts:
            raise Unfusable("a total waits for a reduction")
        update = self._phase(program.update)
        self._phase(Phase((*program.inputs, program.index)))
        tensors = {key: self._new[x] for key, x in program.tensors.items()} | self._added
        written = update.outputs[: 1 + len(program.tensors)]
        zeros = {key: tensor_op(Op.FULL, [0.0], x.dims).node for key, x in self._added.items()}
        last = dataclasses.replace(
            program,
            param=self._new[program.param],
            grad=self._new[program.grad],
            index=self._new[program.index],
            tensors=tensors,
            initial=program.initial | zeros,
            storage=program.storage | dict.fromkeys(self._added, program.dtype),
            measures=measures,
            update=Phase((*written, *self._added.values(), *update.outputs[len(written) :])),
            outline=None,
        )
        stages = [self._stage(last, x) for x in sorted({cut.stage for cut in self._cuts})]
        return LocalProgram([*stages, last], self._cuts, self._iotas, totals)

    def _stage(self, last: Program, number: int) -> Program:
        shares = {x.key: self._shares[x.key] for x in self._cuts if x.stage == number}
        update = Phase((last.param, *(last.tensors | shares).values()))
        return dataclasses.replace(last, measures={}, update=update, new_scalars=last.scalars)

    def _phase(self, phase: Phase) -> Phase:
        for node in schedule(phase.outputs, self._new):
            self._new[node] = self._local(node) if node.level is Level.TENSOR else node
        return Phase(tuple(map(self._new.__getitem__, phase.outputs)), phase.totals)

    def _cutting(self, node: Node) -> tuple[int, ...]:
        return self._layout.cutting(None if node.dims is None else self._labels[node])

    def _local(self, node: Node) -> Node:
        args, dims = tuple(map(self._new.__getitem__, node.args)), node.dims
        if dims:
            labels = self._labels.get(node) or self._labels[self._program.param]
            dims = tuple(1 if axis is None else len(self._box[axis]) for axis in labels)
        attr = dims if node.op is Op.RESHAPE else node.attr
        if isinstance(attr, FromCore):
            attr = attr._replace(exchange=self._exchange(attr.core))
        new = dataclasses.replace(node, args=args, dims=dims, attr=attr)
        if node.op is Op.IOTA and dims != node.dims:
            self._iotas[key := f"#{len(self._added)}"] = node.dims, self._labels[node]
            return Node(Op.TO_INT, (self._state(key, dims),), Kind.BITS, Level.TENSOR, dims)
        if node.op not in REDUCTIONS:
            return new
        across = tuple(x for x in self._cutting(node.args[0]) if x not in self._cutting(node))
        return self._cut(new, across) if across else new

    def _exchange(self, core: Core) -> Exchange:
        sources = [x for x in self._labels if isinstance(x.attr, FromCore)]
        labels = {core.given[x.attr.place]: self._labels[x] for x in sources}
        labels |= {
            x: self._labels[arg] for x, arg in zip(core.taken, sources[0].args, strict=False)
        }
        return Exchange(core, self._layout, labels)

    def _cut(self, node: Node, mesh_dims: tuple[int, ...]) -> Node:
        key, term, share = f"#{len(self._added)}", Value(node.args[0]), node
        if node.op is Op.NORM:
            share = tensor_op(Op.SUM, [term * term], node.dims, node.attr).node
        elif node.op is Op.MAX and (self._is_empty if term.node.dims is None else 0 in term.shape):
            share = tensor_op(Op.FULL, [-float("inf")], node.dims).node
        read = {x.attr for x in schedule([share]) if x.op is Op.STATE}
        stage = max((cut.stage + 1 for cut in self._cuts if cut.key in read), default=0)
        self._cuts.append(
            Cut(key, node.dims, stage, mesh_dims, "MAX" if node.op is Op.MAX else "SUM")
        )
        self._shares[key], whole = share, self._state(key, node.dims)
        return apply(Op.SQRT, Value(whole)).node if node.op is Op.NORM else whole

    def _state(self, key: str, dims: Dims) -> Node:
        self._added[key] = Node(Op.STATE, (), Kind.FLOAT, Level.TENSOR, dims, key)
        return self._added[key]

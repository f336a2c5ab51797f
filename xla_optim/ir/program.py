"""A traced step for one kind of parameter, split into phases at its reductions."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from xla_optim.ir import passes
from xla_optim.ir.graph import Kind, Level, Node, Total, schedule
from xla_optim.ir.outline import Outline
from xla_optim.ir.primitives import COMPOSITE, INPUTS, PRODUCTS, SHAPED, Op
from xla_optim.ir.settings import Structure


@dataclass(frozen=True, eq=False)
class Phase:
    """What runs between two totals. The last phase writes, and the others only measure."""

    outputs: tuple[Node, ...]  # The totals' terms, or the new values of `Program.targets`.
    totals: tuple[Total, ...] = ()

    @functools.cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(schedule(self.outputs))

    @functools.cached_property
    def coefficients(self) -> tuple[Node, ...]:
        """The numbers that the tensor part reads."""
        return arguments_below(Level.TENSOR, self.nodes)

    @functools.cached_property
    def body(self) -> tuple[Node, ...]:
        """The tensor part, in order, with its constants and without its inputs."""
        nodes = schedule(self.outputs, set(self.coefficients))
        return tuple(node for node in nodes if node.op not in INPUTS)

    @functools.cached_property
    def uses_index(self) -> bool:
        return any(node.op is Op.INDEX for node in self.nodes)


@dataclass(frozen=True, eq=False)
class Program:
    rule: Any
    structure: Structure
    options: dict[str, Any]
    param_dtype: torch.dtype
    dtype: torch.dtype  # Of the arithmetic.
    storage: dict[str, torch.dtype]  # For the state tensors whose dtype an option sets.
    rule_keys: tuple[str, ...]  # The state that is the rule's. A checkpoint may lack the rest.
    keeps_idle_rows: bool  # Whether its transforms let it run on a sparse gradient's rows alone.
    # Inputs.
    param: Node
    grad: Node
    index: Node
    scalars: dict[str, Node]
    tensors: dict[str, Node]
    group_scalars: dict[str, Node]  # They follow the options among a group's numbers.
    # Outputs.
    initial: dict[str, Node]
    measures: dict[int, Phase]  # By how many totals each waits for.
    update: Phase
    new_scalars: dict[str, Node]
    new_group_scalars: dict[str, Node]
    reports: dict[str, Node]  # Results for the whole step, which depend on global numbers alone.
    outline: Outline | None  # For hand-written kernels.

    @property
    def phases(self) -> tuple[Phase, ...]:
        return (*self.measures.values(), self.update)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.param, self.grad, *self.tensors.values())

    @property
    def writes_grad(self) -> bool:
        return len(self.update.outputs) > 1 + len(self.tensors)

    @property
    def targets(self) -> tuple[Node, ...]:
        """The inputs that the update overwrites."""
        return (self.param, *self.tensors.values(), *[self.grad] * self.writes_grad)

    def stored_as(self, key: str) -> torch.dtype:
        return self.storage.get(key, self.param_dtype)

    @functools.cached_property
    def elementwise(self) -> bool:
        is_shaped = any(node.op in SHAPED for phase in self.phases for node in phase.body)
        return self.param.dims is None and not is_shaped

    @functools.cached_property
    def has_products(self) -> bool:
        return any(node.op in PRODUCTS for phase in self.phases for node in phase.body)

    @functools.cached_property
    def scalars_on_device(self) -> bool:
        return any(node.level is Level.DEVICE for node in self.scalars.values())

    @functools.cached_property
    def expanded(self) -> "Program":
        """For back ends that make code: no composite primitives, and little on the elements."""
        simple = self.rewritten(passes.expand(COMPOSITE, (Level.DEVICE, Level.TENSOR)))
        return simple.rewritten(passes.hoist).rewritten(passes.share_equals())

    def rewritten(self, change: passes.Pass) -> "Program":
        named = (self.new_scalars, self.new_group_scalars, self.reports)
        roots = [node for phase in self.phases for node in phase.outputs]
        roots += [node for nodes in named for node in nodes.values()]
        outline: tuple[Any, ...] = self.outline or ()
        new = passes.rewrite([*roots, *(x for x in outline if isinstance(x, Node))], change)

        def phase_of(old: Phase) -> Phase:
            return Phase(tuple(map(new.__getitem__, old.outputs)), old.totals)

        new_scalars, new_group_scalars, reports = (
            {key: new[x] for key, x in old.items()} for old in named
        )
        return dataclasses.replace(
            self,
            measures={depth: phase_of(phase) for depth, phase in self.measures.items()},
            update=phase_of(self.update),
            new_scalars=new_scalars,
            new_group_scalars=new_group_scalars,
            reports=reports,
            outline=self.outline and Outline._make(new.get(x, x) for x in outline),
        )

    def split_at_totals(self, global_level: Level) -> "Program":
        """Moves each total into a phase that measures it, and reads it back as a global."""
        found: dict[Total, tuple[int, Node]] = {}
        depth_of: dict[Node, int] = {}

        def change(node: Node) -> Node:
            if node.op is not Op.TOTAL:
                return node
            (term,) = node.args
            depth = max((depth_of.get(earlier, 0) for earlier in schedule([term])), default=0)
            if found.setdefault(node.attr, (depth, term))[1] is not term:
                raise ValueError(
                    f"Two different sums over all parameters are named {node.attr[0]!r}"
                )
            measured = Node(Op.GLOBAL, (), Kind.FLOAT, global_level, attr=node.attr.name)
            depth_of[measured] = depth + 1
            return measured

        program = self.rewritten(change)
        measures = {}
        for depth in sorted({depth for depth, _ in found.values()}):
            own = {total: term for total, (at, term) in found.items() if at == depth}
            measures[depth] = Phase(tuple(own.values()), tuple(own))
        return dataclasses.replace(program, measures=measures)


def arguments_below(level: Level, nodes: Iterable[Node]) -> tuple[Node, ...]:
    """The values that the nodes at or above `level` take from below it."""
    found = (
        arg
        for node in nodes
        for arg in node.args
        if arg.level < level <= node.level and arg.op is not Op.CONST
    )
    return tuple(dict.fromkeys(found))

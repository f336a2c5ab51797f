"""Finds the part of an update that needs whole matrices: its *core*.

Back ends run the core on a stack of equal parameters, and deal that stack out over devices. All
else is element-wise or a plain reduction, and runs wherever the parameter's shards lie.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from xla_optim.ir.graph import Level, Node, schedule
from xla_optim.ir.primitives import PRODUCTS, REDUCTIONS, SHAPED, Op
from xla_optim.ir.program import Phase, Program

VIEWS = (Op.RESHAPE, Op.PERMUTE)


@dataclass(frozen=True, eq=False)
class Core:
    nodes: tuple[Node, ...]
    taken: tuple[Node, ...]  # The tensors that it reads.
    numbers: tuple[Node, ...]  # The coefficients and constants that it reads.
    given: tuple[Node, ...]  # Its results.
    # Into how many independent parts it falls along the parameter's first axis, as experts do.
    copies: int


class FromCore(NamedTuple):
    """The attribute of a product that stands for one of a core's results."""

    core: Core
    place: int
    # For shards: what brings whole matrices to this rank, and takes them back.
    exchange: Any = None


@functools.lru_cache(maxsize=2048)
def core_of(program: Program) -> Core | None:
    """It spans all reshapes and reductions that lead to a product, or follow from one."""
    phase, shape = program.update, program.param.dims
    products = [node for node in phase.body if node.op in PRODUCTS]
    if not products or shape is None:
        return None
    related = {*schedule(products), *_descendants(phase, set(products))}
    shaped = {x for x in related if x.op in SHAPED and x.op is not Op.IOTA}
    inside = _descendants(phase, shaped) & set(schedule(shaped))
    nodes = tuple(node for node in phase.body if node in inside)
    read = dict.fromkeys(arg for node in nodes for arg in node.args if arg not in inside)
    used = {*phase.outputs, *(arg for x in phase.body if x not in inside for arg in x.args)}
    taken = tuple(node for node in read if node.level is Level.TENSOR)
    given = tuple(node for node in nodes if node in used)
    is_stacked = len(shape) > 2 and all((x.dims or ())[:1] == shape[:1] for x in (*taken, *given))
    return Core(
        nodes,
        taken,
        tuple(node for node in read if node.level < Level.TENSOR),
        given,
        shape[0]
        if is_stacked and shape[0] and all(_keeps_apart(x, shape[0]) for x in nodes)
        else 1,
    )


def narrow_dtype(node: Node) -> torch.dtype | None:
    """The dtype that the node's values have been rounded to, in which they can travel."""
    while node.op in VIEWS:
        node = node.args[0]
    return node.attr if node.op is Op.ROUND_TO or node.op in PRODUCTS else None


@functools.lru_cache(maxsize=2048)
def collapsed(program: Program) -> Program:
    """With one node for each of the core's results, in place of all the core's own."""
    core = core_of(program)
    if core is None or any(isinstance(node.attr, FromCore) for node in core.nodes):
        return program
    new: dict[Node, Node] = {}
    # Making the stack rounds them, with one op for all.
    unrounded = [x.args[0] if x.op is Op.ROUND_TO else x for x in core.taken]
    for node in schedule([*core.taken, *core.numbers, *program.update.outputs]):
        is_given = node in core.given
        args = tuple(new[x] for x in ((*unrounded, *core.numbers) if is_given else node.args))
        if is_given:
            attr = FromCore(core, core.given.index(node))
            new[node] = dataclasses.replace(node, op=Op.MATMUL, args=args, attr=attr)
        else:
            new[node] = node if args == node.args else dataclasses.replace(node, args=args)
    return dataclasses.replace(
        program, update=Phase(tuple(map(new.__getitem__, program.update.outputs)))
    )


def _descendants(phase: Phase, sources: set[Node]) -> set[Node]:
    found = set(sources)
    for node in phase.body:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def _keeps_apart(node: Node, copies: int) -> bool:
    """Whether each of so many equal parts of its first axis needs only that of its arguments."""
    dims, args = node.dims or (), [x.dims or () for x in node.args if x.level is Level.TENSOR]
    if not all(x and x[0] % copies == 0 for x in (dims, *args)) or node.op is Op.EVERY_NTH:
        return False
    if node.op is Op.RESHAPE:
        return True
    if node.op is Op.PERMUTE:
        return bool(node.attr[0] == 0)
    if node.op in REDUCTIONS:
        return 0 not in node.attr
    are_alike = all(len(x) == len(dims) and x[0] == dims[0] for x in args)
    return are_alike and (node.op not in PRODUCTS or len(dims) > 2)

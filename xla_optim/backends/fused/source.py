"""Prints the per-element body of a loop, given a language's spelling of each op."""

from collections.abc import Callable, Iterator, Mapping

from xla_optim.backends.fused.loops import Loop, Nest
from xla_optim.ir.graph import Node
from xla_optim.ir.primitives import Op

COMMON = {
    op: f"{{0}} {symbol} {{1}}"
    for op, symbol in {
        **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.IMUL: "*"},
        **{Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">=", Op.EQ: "==", Op.NE: "!="},
        **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.IADD: "+", Op.IAND: "&"},
    }.items()
} | {
    Op.NEG: "-{0}",
    Op.SIGN_MASK: "{0} >> 31",
    Op.IOTA: "place",
    Op.INDEX: "index",
    # A reduction is in a body only if its axes have size 1.
    **dict.fromkeys((Op.FULL, Op.RESHAPE, Op.SUM, Op.MAX), "{0}"),
}


def names(nest: Nest, loop: Loop) -> dict[Node, str]:
    """Numbers the variables, so that nothing a user typed ends up in source code."""
    return {
        **{node: f"k{i}" for i, node in enumerate(nest.coefficients)},
        **{node: f"x{i}" for i, (node, _) in enumerate(loop.loads)},
        **{node: f"v{i}" for i, node in enumerate(loop.body)},
    }


def coefficients(nest: Nest, loop: Loop) -> Iterator[tuple[Node, str]]:
    """The coefficients that the loop reads, each with its place in the table."""
    read = {arg for node in loop.body for arg in node.args}
    for column, node in enumerate(nest.coefficients):
        if node in read:
            yield node, f"t * {len(nest.coefficients)} + {column}"


def assignments(
    loop: Loop, name: Mapping[Node, str], spelling: Mapping[Op, str], literal: Callable[[Node], str]
) -> Iterator[tuple[Node, str]]:
    """Each node of the body, with its expression."""
    for node in loop.body:
        if node.op is Op.CONST:
            yield node, literal(node)
        else:
            attr = str(node.attr).removeprefix("torch.")
            yield node, spelling[node.op].format(*map(name.get, node.args), attr=attr)

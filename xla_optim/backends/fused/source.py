"""Prints the per-element body of a program, given a language's spelling of each op."""

from collections.abc import Callable, Iterator, Mapping

import torch

from xla_optim.ir.graph import Node
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Program

INFIX = {
    op: f"{{0}} {symbol} {{1}}"
    for op, symbol in {
        **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.IMUL: "*"},
        **{Op.LT: "<", Op.LE: "<=", Op.GT: ">", Op.GE: ">=", Op.EQ: "==", Op.NE: "!="},
        **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.IADD: "+", Op.IAND: "&"},
    }.items()
} | {Op.NEG: "-{0}", Op.SIGN_MASK: "{0} >> 31", Op.FULL: "{0}"}


def names(program: Program) -> dict[Node, str]:
    """Generated names, so that nothing a user typed ends up in source code."""
    return {
        program.grad: "grad",
        program.index: "index",
        **{node: f"x{i}" for i, node in enumerate([program.param, *program.tensors.values()])},
        **{node: f"c{i}" for i, node in enumerate(program.update.coefficients)},
        **{node: f"t{i}" for i, node in enumerate(program.update.body)},
    }


def stored_dtypes(program: Program) -> list[torch.dtype]:
    """The dtypes in memory of x0, x1 and so on: the parameter, then its state."""
    return [program.param_dtype, *map(program.stored_as, program.tensors)]


def assignments(
    program: Program, spelling: Mapping[Op, str], literal: Callable[[Node], str]
) -> Iterator[tuple[Node, str, str]]:
    """Each node of the body, with its name and its expression."""
    name = names(program)
    for node in program.update.body:
        if node.op is Op.CONST:
            yield node, name[node], literal(node)
        else:
            args = (name[arg] for arg in node.args)
            yield (
                node,
                name[node],
                spelling[node.op].format(*args, attr=str(node.attr).removeprefix("torch.")),
            )

"""Prints the per-element body of a program, given a language's spelling of each op."""

from collections.abc import Callable, Iterator, Mapping

import torch

from xla_optim.graph import Node
from xla_optim.tracing.program import Program

INFIX = {
    op: f"{{0}} {symbol} {{1}}"
    for op, symbol in {
        **{"add": "+", "sub": "-", "mul": "*", "div": "/", "imul": "*"},
        **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
        **{"and": "&", "or": "|", "xor": "^"},
    }.items()
} | {"neg": "-{0}", "full": "{0}"}


def names(program: Program) -> dict[Node, str]:
    """Generated names, so that nothing a user typed ends up in source code."""
    return {
        program.grad: "grad",
        program.index: "index",
        **{node: f"x{i}" for i, node in enumerate([program.param, *program.tensors.values()])},
        **{node: f"c{i}" for i, node in enumerate(program.coefficients)},
        **{node: f"t{i}" for i, node in enumerate(program.body)},
    }


def stored_dtypes(program: Program) -> list[torch.dtype]:
    """The dtypes in memory of x0, x1 and so on: the parameter, then its state."""
    precision = program.precision
    return [precision.param_dtype, *map(precision.storage, program.tensors)]


def assignments(
    program: Program, spelling: Mapping[str, str], literal: Callable[[Node], str]
) -> Iterator[tuple[Node, str, str]]:
    """Each node of the body, with its name and its expression."""
    name = names(program)
    for node in program.body:
        if node.op == "const":
            yield node, name[node], literal(node)
        else:
            args = (name[arg] for arg in node.args)
            yield node, name[node], spelling[node.op].format(*args, attr=node.attr)

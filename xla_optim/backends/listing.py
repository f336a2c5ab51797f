"""A program's tensor part as a list of instructions over numbered registers, for eager ops."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from xla_optim.graph import Kind, Level, Node, schedule
from xla_optim.tracing.program import Program


class Instruction(NamedTuple):
    node: Node
    args: tuple[int, ...]
    dead: tuple[int, ...]  # Registers that nothing reads afterwards.


class Listing(NamedTuple):
    """Registers hold the inputs, the index, the coefficients, then each instruction's result."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


def decisions(coefficients: Sequence[Any]) -> tuple[bool | None, ...]:
    """The conditions that the host has already settled."""
    return tuple([value if isinstance(value, bool) else None for value in coefficients])


@functools.lru_cache(maxsize=1024)
def listing(program: Program, decided: tuple[bool | None, ...], *, merge: bool) -> Listing:
    """Leaves out the branches not taken. With `merge`, uses ops like addcmul to save passes."""
    known = dict(zip(program.coefficients, decided, strict=False))
    registers = [*program.inputs, program.index, *program.coefficients]
    outputs = _rewrite(program.outputs, registers, lambda node: _taken_branch(node, known))
    if merge:
        uses = Counter(arg for node in schedule(outputs, set(registers)) for arg in node.args)
        uses.update(outputs)
        outputs = _rewrite(outputs, registers, lambda node: _merged(node, uses), uses)

    body = schedule(outputs, set(registers))
    number = {node: register for register, node in enumerate([*registers, *body])}
    last_reader = {arg: node for node in body for arg in node.args if arg not in outputs}
    instructions = tuple(
        Instruction(
            node,
            tuple(number[arg] for arg in node.args),
            tuple({number[arg] for arg in node.args if last_reader.get(arg) is node}),
        )
        for node in body
    )
    return Listing(instructions, tuple(number[node] for node in outputs))


def _rewrite(
    outputs: Sequence[Node], inputs: Sequence[Node], change: Any, uses: Counter[Node] | None = None
) -> list[Node]:
    new: dict[Node, Node] = {}
    for node in schedule(outputs, set(inputs)):
        args = tuple(new.get(arg, arg) for arg in node.args)
        new[node] = change(dataclasses.replace(node, args=args))
        if uses is not None:
            uses[new[node]] = uses[node]
    return [new.get(node, node) for node in outputs]


def _taken_branch(node: Node, known: dict[Node, bool | None]) -> Node:
    condition = known.get(node.args[0]) if node.op == "where" else None
    if condition is None:
        return node
    branch = node.args[1 if condition else 2]
    return branch if (branch.level, branch.dims) == (node.level, node.dims) else node


def _merged(node: Node, uses: Counter[Node]) -> Node:
    """`x ± s * a`, `x ± s * a * b` and `x ± s * a / b`, for a host number s, as one op each."""
    if node.op not in ("add", "sub") or node.kind is not Kind.FLOAT:
        return node
    x, term = node.args

    def is_full(*nodes: Node) -> bool:
        return all(n.level is Level.TENSOR and n.dims == node.dims for n in nodes)

    def is_scaled(n: Node) -> bool:
        single = n.op == "mul" and uses[n] == 1
        return single and n.args[0].level is Level.HOST and is_full(n.args[1])

    sign = 1 if node.op == "add" else -1
    if is_full(x) and is_scaled(term):
        return dataclasses.replace(node, op="add_scaled", args=(x, *term.args), attr=sign)
    if term.op in ("mul", "div") and uses[term] == 1:
        scaled, other = term.args
        if is_full(x, other) and is_scaled(scaled):
            args = (x, *scaled.args, other)
            return dataclasses.replace(node, op=f"addc{term.op}", args=args, attr=sign)
    return node

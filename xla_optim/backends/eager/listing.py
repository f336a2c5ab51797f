"""A phase's tensor part as a list of instructions over numbered registers, for eager ops."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.batch import Member
from xla_optim.backends.scalars import Values, for_member
from xla_optim.compat.tensors import as_real, element_index
from xla_optim.ir import interpreter, passes
from xla_optim.ir.graph import Kind, Level, Node, schedule
from xla_optim.ir.primitives import Op
from xla_optim.ir.program import Phase, Program


class Merged(NamedTuple):
    """The attribute of an addition that has taken in a product, as torch's `addcmul` does."""

    function: str
    sign: int

    def keyword(self, factor: float) -> dict[str, float]:
        return {"alpha" if self.function == "add" else "value": self.sign * factor}


class Instruction(NamedTuple):
    node: Node
    args: tuple[int, ...]
    dead: tuple[int, ...]  # Registers that nothing reads afterwards.


class Listing(NamedTuple):
    """The registers hold the parameter, its state, its gradient, the elements' index and the
    coefficients, and then each instruction's result. An update's outputs are in the same order.
    """

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    shares_memory: tuple[bool, ...]  # Which outputs are an input, or may be a view of one.


def listing(program: Program, phase: Phase, coefficients: Sequence[Any], *, merge: bool) -> Listing:
    """Leaves out the branches that the coefficients rule out, where the host knows their values.

    With `merge` it uses ops such as addcmul, which save passes over memory and round as torch's do.
    """
    decided = tuple([value if isinstance(value, bool) else None for value in coefficients])
    return _listing(program, phase, decided, merge)


@functools.lru_cache(maxsize=1024)
def _listing(
    program: Program, phase: Phase, decided: tuple[bool | None, ...], merge: bool
) -> Listing:
    tensors = [program.param, *program.tensors.values(), program.grad]
    registers = [*tensors, program.index, *phase.coefficients]
    given, known = set(registers), dict(zip(phase.coefficients, decided, strict=False))
    new = passes.rewrite(phase.outputs, passes.take_branches(known), given)
    outputs = [new[node] for node in phase.outputs]
    if merge:
        outputs = _merge_products(outputs, given)

    body = schedule(outputs, given)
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
    shares = tuple(node in given or node.op in interpreter.VIEW_OPS for node in outputs)
    return Listing(instructions, tuple(number[node] for node in outputs), shares)


def execute(code: Listing, registers: list[Any], apply: Callable[[Instruction], Any]) -> None:
    """Appends each instruction's result to the registers, and frees those that are done with."""
    for instruction in code.instructions:
        registers.append(apply(instruction))
        for register in instruction.dead:
            registers[register] = None


def outputs_for_member(
    program: Program,
    phase: Phase,
    inputs: Sequence[Tensor],
    values: Values,
    place: int,
    member: Member,
) -> list[Tensor]:
    """The phase's outputs for one member of a batch."""
    coefficients = [for_member(node, values[node], place) for node in phase.coefficients]
    code = listing(program, phase, coefficients, merge=True)
    first_index = member.indices() if phase.uses_index else None
    dense = [x if x.layout is torch.strided else x.to_dense() for x in inputs]
    return compute(code, program.dtype, dense, first_index, coefficients)


def compute(
    code: Listing,
    dtype: torch.dtype,
    inputs: Sequence[Tensor],
    first_index: int | Tensor | None,
    coefficients: Sequence[Any],
) -> list[Tensor]:
    """One parameter's outputs, which share no memory with the inputs. Dynamo can trace this."""
    # Autograd saves the inputs, so under differentiable=True they must not be overwritten.
    copy = torch.is_grad_enabled()
    registers: list[Any] = [
        as_real(x).to(dtype, copy=copy) if copy or x.dtype is not dtype else x for x in inputs
    ]
    param = registers[0]
    registers += [None if first_index is None else element_index(param, first_index), *coefficients]

    def apply(x: Instruction) -> Any:
        args = [registers[i] for i in x.args]
        if isinstance(x.node.attr, Merged):
            factor = x.node.attr.keyword(args.pop(1))
            return getattr(torch, x.node.attr.function)(*args, **factor)
        return interpreter.on_torch(x.node, args, param, dtype)

    execute(code, registers, apply)
    return [
        registers[i].clone() if shares else registers[i]
        for i, shares in zip(code.outputs, code.shares_memory, strict=True)
    ]


def _merge_products(outputs: list[Node], given: set[Node]) -> list[Node]:
    order = schedule(outputs, given)
    uses = Counter([*outputs, *(arg for node in order for arg in node.args)])
    new: dict[Node, Node] = {}
    for node in order:
        args = tuple(new.get(arg, arg) for arg in node.args)
        new[node] = _merged(dataclasses.replace(node, args=args), uses)
        uses[new[node]] = uses[node]
    return [new.get(node, node) for node in outputs]


def _merged(node: Node, uses: Counter[Node]) -> Node:
    """`x ± s * a`, `x ± s * a * b` and `x ± s * a / b`, for a host number s, as one op each."""
    if node.op not in (Op.ADD, Op.SUB) or node.kind is not Kind.FLOAT:
        return node
    x, term = node.args

    def is_full(*nodes: Node) -> bool:
        return all(n.level is Level.TENSOR and n.dims == node.dims for n in nodes)

    def is_scaled(n: Node) -> bool:
        single = n.op is Op.MUL and uses[n] == 1
        return single and n.args[0].level is Level.HOST and is_full(n.args[1])

    sign = 1 if node.op is Op.ADD else -1
    if is_full(x) and is_scaled(term):
        return dataclasses.replace(node, args=(x, *term.args), attr=Merged("add", sign))
    if term.op in (Op.MUL, Op.DIV) and uses[term] == 1:
        scaled, other = term.args
        if is_full(x, other) and is_scaled(scaled):
            merged = Merged(f"addc{term.op.name.lower()}", sign)
            return dataclasses.replace(node, args=(x, *scaled.args, other), attr=merged)
    return node

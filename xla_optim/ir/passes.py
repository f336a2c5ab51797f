"""Rewrites of a graph. Each maps a node, whose arguments are done, to its replacement."""

import dataclasses
import itertools
from collections.abc import Callable, Container, Iterable, Mapping

from xla_optim.ir.graph import Kind, Level, Node, Operand, Value, apply, schedule
from xla_optim.ir.primitives import SHAPED, Op

Pass = Callable[[Node], Node]


def rewrite(outputs: Iterable[Node], change: Pass, keep: Container[Node] = ()) -> dict[Node, Node]:
    """The replacement of every node that `outputs` need. It does not look into those to `keep`."""
    outputs = list(outputs)
    new = {node: node for node in outputs if node in keep}
    for node in schedule(outputs, keep):
        args = tuple([new.get(arg, arg) for arg in node.args])
        if args == node.args:
            new[node] = change(node)
            continue
        is_fixed = node.op in SHAPED or node.op in (Op.FULL, Op.TOTAL)
        level = node.level if is_fixed else max(arg.level for arg in args)
        new[node] = change(dataclasses.replace(node, args=args, level=level))
    return new


def from_stored_state(param: Node, state: Iterable[Node]) -> Node:
    """Has a parameter whose update can be skipped read its new state as that is stored.

    Where the update is not skipped the two are equal, and the device computes them only once.
    """
    if param.op is not Op.WHERE or param.args[0].level is Level.TENSOR:
        return param
    skip, old, updated = param.args
    kept = (x for x in state if x.op is Op.WHERE and x.args[0] is skip)
    new = {
        x.args[2]: x
        for x in kept
        if x.args[2].args and x.args[2].level is Level.TENSOR and x.args[2].dims == x.dims
    }
    new |= {node: node for node in schedule([updated]) if node.op is Op.TOTAL}
    for node in schedule([updated], new):
        args = tuple([new.get(arg, arg) for arg in node.args])
        new[node] = node if args == node.args else dataclasses.replace(node, args=args)
    return dataclasses.replace(param, args=(skip, old, new[updated]))


def share_equals() -> Pass:
    """Computes equal expressions once."""
    seen: dict[object, Node] = {}

    def change(node: Node) -> Node:
        # The text tells 0.0 from -0.0.
        return seen.setdefault((node.op, node.args, node.kind, node.dims, repr(node.attr)), node)

    return change


def expand(ops: Container[Op], levels: Container[Level]) -> Pass:
    """Spells composite primitives with simpler ones, for back ends that lack them."""

    def change(node: Node) -> Node:
        if node.op not in ops or node.level not in levels:
            return node
        return _DEFINITIONS[node.op](*map(Value, node.args)).node

    return change


def _lerp(start: Value, end: Value, weight: Value) -> Value:
    near = weight < 0.5
    slope = apply(Op.WHERE, near, weight, weight - 1)
    return apply(Op.WHERE, near, start, end) + slope * (end - start)


def _sign(x: Value) -> Value:
    return apply(Op.WHERE, x > 0, 1.0, apply(Op.WHERE, x < 0, -1.0, 0.0))


_DEFINITIONS: dict[Op, Callable[..., Value]] = {
    Op.LERP: _lerp,
    Op.SIGN: _sign,
    # XLA's, C++'s and Triton's own may drop a NaN.
    Op.MAXIMUM: lambda a, b: apply(Op.WHERE, (a > b) | (a != a), a, b),
    Op.MINIMUM: lambda a, b: apply(Op.WHERE, (a < b) | (a != a), a, b),
}


def take_branches(decided: Mapping[Node, bool | None]) -> Pass:
    """Leaves out the branches that conditions of known value do not take."""

    def change(node: Node) -> Node:
        condition = decided.get(node.args[0]) if node.op is Op.WHERE else None
        if condition is None:
            return node
        branch = node.args[1 if condition else 2]
        return branch if (branch.level, branch.dims) == (node.level, node.dims) else node

    return change


def hoist(node: Node) -> Node:
    """Takes decisions and signs off the elements and onto the scalar factors beside them.

    Every rewrite is exact, also for NaN and inf. So a choice between `x + s * y` and `x` stays.
    """
    if node.level is not Level.TENSOR or node.kind is not Kind.FLOAT:
        return node
    if node.op is Op.MUL:
        factor, x = factor_of(node)
        return (
            hoist((-factor * Value(x.args[0])).node) if x.op is Op.NEG and x is not node else node
        )
    if node.op is not Op.WHERE or node.args[0].level is Level.TENSOR:
        return node
    condition, a, b = node.args
    a = a.args[1] if a.op is Op.WHERE and a.args[0] is condition and a.dims == node.dims else a
    b = b.args[2] if b.op is Op.WHERE and b.args[0] is condition and b.dims == node.dims else b
    chosen = apply(Op.WHERE, Value(condition), Value(a), Value(b)).node
    if (chosen.level, chosen.dims) != (node.level, node.dims):
        return node
    for (s, x), (t, y) in itertools.product(_ways_to_factor(a), _ways_to_factor(b)):
        if x is y:
            return (apply(Op.WHERE, Value(condition), s, t) * Value(x)).node
    return chosen


def factor_of(node: Node) -> tuple[Operand, Node]:
    """A product as its scalar factor and the rest. Anything else has the factor 1."""
    if node.op is Op.MUL:
        factor, rest = sorted(node.args, key=lambda arg: arg.level)
        if factor.level < Level.TENSOR:
            return Value(factor), rest
    return 1.0, node


def _ways_to_factor(node: Node) -> list[tuple[Operand, Node]]:
    return [(1.0, node), factor_of(node)]

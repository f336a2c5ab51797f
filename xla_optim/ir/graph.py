"""The expression graph that a rule is traced into, and the symbolic values that build it."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch

from xla_optim.ir.primitives import COMPARISONS, HASHING, LOGICAL, Combine, Op

# None stands for the parameter's shape, whatever it is, so one trace serves every shape.
Dims: TypeAlias = tuple[int, ...] | None


class Kind(enum.Enum):
    BOOL = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()
    BITS = enum.auto()  # 32 bits of a hash, which wrap around.

    __hash__ = object.__hash__


class Level(enum.IntEnum):
    """Where a node is computed. Each node takes the highest level among its arguments."""

    HOST = 0  # A float64 on the host, so `1 - beta` and `log(beta)` keep their digits.
    DEVICE = 1  # One number per parameter, on the device.
    TENSOR = 2


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    args: tuple[Node, ...]
    kind: Kind
    level: Level
    dims: Dims = ()
    attr: Any = None


class NeedsShape(BaseException):
    """The rule is not element-wise, so it must be traced again for each shape.

    Not an Exception, so that a rule's own error handling cannot swallow it.
    """


# Counters stay exact under these. A product is a float, because `step * step` would overflow.
_EXACT_ON_INTS = frozenset({Op.ADD, Op.SUB})


def _binary(op: Op, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return apply(op, other, self) if swap else apply(op, self, other)

    return method


class Value:
    """A number or a tensor inside a rule. It records arithmetic instead of doing it."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # Makes a NumPy number on the left defer to the methods below.

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def shape(self) -> tuple[int, ...]:
        if self.node.dims is None:
            raise NeedsShape
        return self.node.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Value:
        if self.ndim != 2:
            raise ValueError(f".T needs a matrix, not shape {self.shape}")
        return self.mT

    @property
    def mT(self) -> Value:
        return self.transpose(-2, -1)

    def transpose(self, dim0: int, dim1: int) -> Value:
        order = list(range(self.ndim))
        a, b = (axis("transpose", dim, self.shape) for dim in (dim0, dim1))
        order[a], order[b] = b, a
        return tensor_op(Op.PERMUTE, [self], tuple(self.shape[dim] for dim in order), tuple(order))

    def reshape(self, *shape: Any) -> Value:
        """Takes sizes or a tuple of them. One may be -1."""
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        try:
            dims = np.broadcast_to(False, self.shape).reshape(sizes).shape
        except (TypeError, ValueError) as error:
            raise type(error)(f"reshape cannot give shape {self.shape} the sizes {sizes}") from None
        return self if dims == self.shape else tensor_op(Op.RESHAPE, [self], dims, dims)

    def __matmul__(self, other: Value) -> Value:
        return tensor_op(Op.MATMUL, [self, other], product_shape("@", self, other))

    __add__, __radd__ = _binary(Op.ADD), _binary(Op.ADD, swap=True)
    __sub__, __rsub__ = _binary(Op.SUB), _binary(Op.SUB, swap=True)
    __mul__, __rmul__ = _binary(Op.MUL), _binary(Op.MUL, swap=True)
    __truediv__, __rtruediv__ = _binary(Op.DIV), _binary(Op.DIV, swap=True)
    __and__, __rand__ = _binary(Op.AND), _binary(Op.AND, swap=True)
    __or__, __ror__ = _binary(Op.OR), _binary(Op.OR, swap=True)
    __lt__, __le__, __gt__, __ge__ = _binary(Op.LT), _binary(Op.LE), _binary(Op.GT), _binary(Op.GE)
    __eq__, __ne__ = _binary(Op.EQ), _binary(Op.NE)  # type: ignore[assignment]
    __rpow__ = _binary(Op.POW, swap=True)

    def __pow__(self, exponent: Operand) -> Value:
        if not isinstance(exponent, Value) and exponent in (2, 0.5):
            return self * self if exponent == 2 else apply(Op.SQRT, self)
        return apply(Op.POW, self, exponent)

    def __neg__(self) -> Value:
        return apply(Op.NEG, self)

    def __abs__(self) -> Value:
        return apply(Op.ABS, self)

    def __invert__(self) -> Value:
        return apply(Op.NOT, self)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A rule cannot branch on a value, which is not known until the step runs. Replace "
            "`if`, `and`, `or`, `min` and `max` with xla_optim.ops.where(condition, a, b), `&`, "
            "`|`, ops.minimum and ops.maximum, or list the option in the rule's `static`."
        )

    def __float__(self) -> NoReturn:
        raise TypeError(
            "A rule cannot read a value back as a Python number. Compute with xla_optim.ops "
            "(ops.sqrt for math.sqrt, ops.where for a branch), or list the option in the rule's "
            "`static`."
        )

    item = __int__ = __index__ = __float__


Operand: TypeAlias = Value | float


def leaf(op: Op, attr: Any, kind: Kind, level: Level, dims: Dims = ()) -> Value:
    """An input of the graph."""
    return Value(Node(op, (), kind, level, dims, attr))


def iota(dims: Dims) -> Value:
    """Numbers the elements of a tensor of this shape."""
    return Value(Node(Op.IOTA, (), Kind.BITS, Level.TENSOR, dims))


def seed_from(count: Value) -> Value:
    return Value(Node(Op.SEED, (count.node,), Kind.BITS, count.node.level))


def reinterpret(x: Value) -> Value:
    """A float32 as its bits, or the reverse."""
    node = x.node
    op, kind = (Op.AS_BITS, Kind.BITS) if node.kind is Kind.FLOAT else (Op.FROM_BITS, Kind.FLOAT)
    return Value(Node(op, (node,), kind, node.level, node.dims))


class Total(NamedTuple):
    """A reduction over all elements of all parameters. Programs that use one name share it."""

    name: str
    combine: Combine


def total(name: str, combine: Combine, terms: Value) -> Value:
    args = (as_node(terms, Kind.FLOAT),)
    return Value(Node(Op.TOTAL, args, Kind.FLOAT, Level.DEVICE, attr=Total(name, combine)))


def round_to(x: Operand, dtype: torch.dtype) -> Value:
    return apply(Op.ROUND_TO, x, attr=dtype)


def is_tensor(operand: Operand) -> bool:
    return as_node(operand).level is Level.TENSOR


def as_node(operand: Operand, kind: Kind | None = None) -> Node:
    """The node for a value or a Python number, converted to `kind` if that is given."""
    if isinstance(operand, Value):
        node = operand.node
    elif isinstance(operand, bool | np.bool_):
        node = Node(Op.CONST, (), Kind.BOOL, Level.HOST, attr=bool(operand))
    elif isinstance(operand, numbers.Integral):
        node = Node(Op.CONST, (), Kind.INT, Level.HOST, attr=int(operand))
    elif isinstance(operand, numbers.Real):
        node = Node(Op.CONST, (), Kind.FLOAT, Level.HOST, attr=float(operand))
    else:
        found = repr(operand) if isinstance(operand, str | None) else type(operand).__name__
        raise TypeError(f"An optimizer computes with its arguments and numbers, not {found}")
    if kind is None or node.kind is kind:
        return node
    if kind is Kind.BOOL:
        raise TypeError("Expected a condition, such as `x != 0`, and got a number")
    if node.op is Op.CONST:
        value = float(node.attr) if kind is Kind.FLOAT else int(node.attr)
        return Node(Op.CONST, (), kind, Level.HOST, attr=value)
    return Node(
        Op.TO_FLOAT if kind is Kind.FLOAT else Op.TO_INT, (node,), kind, node.level, node.dims
    )


def apply(op: Op, *operands: Operand, attr: Any = None) -> Value:
    """An element-wise op, with NumPy's broadcasting."""
    condition = [as_node(operands[0], Kind.BOOL)] if op is Op.WHERE else []
    operands = operands[len(condition) :]
    kinds = {as_node(operand).kind for operand in operands}
    if op in LOGICAL:
        kind = Kind.BOOL
    elif op in HASHING:
        kind = Kind.BITS
    elif op in _EXACT_ON_INTS and kinds == {Kind.INT}:
        kind = Kind.INT
    else:
        kind = kinds.pop() if op is Op.WHERE and len(kinds) == 1 else Kind.FLOAT
    args = (*condition, *(as_node(operand, kind) for operand in operands))
    result = Kind.BOOL if op in COMPARISONS else kind
    level = max(arg.level for arg in args)
    return Value(Node(op, args, result, level, broadcast(*(arg.dims for arg in args)), attr))


def tensor_op(op: Op, operands: Iterable[Operand], dims: Dims, attr: Any = None) -> Value:
    """An op that decides its own shape."""
    args = tuple(as_node(operand, Kind.FLOAT) for operand in operands)
    return Value(Node(op, args, Kind.FLOAT, Level.TENSOR, dims, attr))


def axis(primitive: str, dim: int, shape: tuple[int, ...]) -> int:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{primitive} takes whole numbers as dimensions, not {dim!r}")
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"{primitive} got dim={dim} for shape {shape}")
    return dim % len(shape)


def product_shape(primitive: str, a: Value, b: Value) -> tuple[int, ...]:
    if not (isinstance(a, Value) and isinstance(b, Value)):
        raise TypeError(f"{primitive} takes two of the rule's tensors")
    batches = zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    fits = min(a.ndim, b.ndim) >= 2 and all(m == n or 1 in (m, n) for m, n in batches)
    if not fits or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"Cannot multiply shapes {a.shape} and {b.shape} in {primitive}")
    return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def broadcast(*all_dims: Dims) -> Dims:
    if len(distinct := set(all_dims) - {()}) < 2:
        return next(iter(distinct), ())
    known = [dims for dims in all_dims if dims is not None]
    if len(known) == len(all_dims):
        return np.broadcast_shapes(*known)
    if any(known):
        raise NeedsShape
    return None


def schedule(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The nodes that `outputs` need, each after its arguments, without the `known` ones."""
    order: dict[Node, None] = {}
    stack = list(outputs)[::-1]
    while stack:
        node = stack[-1]
        waiting = [arg for arg in node.args if arg not in order and arg not in known]
        if waiting and node not in known:
            stack.extend(reversed(waiting))
        elif stack.pop() not in known:
            order[node] = None
    return list(order)


def depends_on_parameter(node: Node) -> bool:
    """Whether it can differ between the parameters of one group. A total cannot."""
    totals = {x for x in schedule([node]) if x.op is Op.TOTAL}
    return any(x.op is Op.STATE or x.level is Level.TENSOR for x in schedule([node], totals))

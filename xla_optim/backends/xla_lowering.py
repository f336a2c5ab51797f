"""Turns graph nodes into XLA ops."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from xla_optim.graph import Kind, Node
from xla_optim.tracing.evaluate import FLOAT32_EXPONENT_MASK, torch_dtype
from xla_optim.xla_runtime import Builder, Op

_DIRECT = {
    op: op.capitalize()
    for op in (
        *("add", "sub", "mul", "div", "pow", "neg", "abs", "sqrt", "exp", "expm1", "log", "floor"),
        *("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not", "xor"),
    )
} | {
    "imul": "Mul",
}


class Lowered(NamedTuple):
    op: Op
    shape: tuple[int, ...]
    stacked: bool = False  # Whether `op` has a leading axis of parameters before `shape`.


class Lowering:
    """Lowers nodes for one parameter of `shape`, or for a stack of `rows` such parameters."""

    def __init__(
        self,
        builder: Builder,
        dtype: torch.dtype,
        shape: tuple[int, ...] = (),
        rows: int = 1,
        counter: torch.dtype = torch.int32,
    ) -> None:
        self._counter = counter
        self._builder, self._op = builder, builder.op
        self._dtype, self._shape, self._rows = dtype, shape, rows

    def run(self, nodes: Iterable[Node], values: dict[Node, Lowered]) -> None:
        for node in nodes:
            values[node] = self._lower(node, [values[arg] for arg in node.args])

    def expand(self, x: Lowered, shape: tuple[int, ...], stacked: bool) -> Op:
        if (x.shape, x.stacked) == (shape, stacked):
            return x.op
        sizes = self._sizes(shape, stacked)
        axes = [0] * x.stacked + list(range(len(sizes) - len(x.shape), len(sizes)))
        return self._op("BroadcastInDim", x.op, sizes=sizes, dimensions=axes)

    def cast(self, op: Op, kind: Kind) -> Op:
        """Any real number as the type that nodes of `kind` have."""
        if kind is Kind.BOOL:
            return self._op("Ne", self._builder.convert(op, self._dtype), self._number(0))
        return self._builder.convert(op, self.dtype_of(kind))

    def element_index(self, first: list[int], stacked: bool) -> Lowered:
        """One iota for each axis, because a reshaped iota would not shard."""
        starts = self._builder.constant(first if stacked else first[0], torch.int32)
        index = self.expand(Lowered(starts, (), stacked), self._shape, stacked)
        for dim in range(len(self._shape)):
            iota = self._builder.iota(self._sizes(self._shape, stacked), dim + stacked)
            stride = self._integer(math.prod(self._shape[dim + 1 :]) % 2**31)
            index = self._op("Add", index, self._op("Mul", iota, stride))
        return Lowered(index, self._shape, stacked)

    def _lower(self, node: Node, args: list[Lowered]) -> Lowered:
        if node.op == "const":
            return Lowered(self._builder.constant(node.attr, self.dtype_of(node.kind)), ())
        shape = self._shape if node.dims is None else node.dims
        if node.op == "iota":
            return Lowering(self._builder, self._dtype, shape).element_index([0], False)
        stacked = any(arg.stacked for arg in args)
        if node.op in ("sum", "norm"):
            result = self._reduce(node, args[0], shape)
        elif node.op == "transpose":
            result = self._op("Transpose", args[0].op, permutation=[0, 2, 1] if stacked else [1, 0])
        elif node.op in ("matmul", "addmm"):
            result = self._product(node, args, shape)
        elif node.op in _DIRECT:
            # The builder broadcasts scalars by itself.
            ops = [self.expand(x, shape, stacked) if x.shape or x.stacked else x.op for x in args]
            result = self._op(_DIRECT[node.op], *ops)
        else:
            result = self._composite(node, [self.expand(x, shape, stacked) for x in args])
        return Lowered(result, shape, stacked)

    def _composite(self, node: Node, args: list[Op]) -> Op:
        op, builder, x = self._op, self._builder, args[0]
        if node.op == "where":
            return op("Select", *args)
        if node.op in ("maximum", "minimum"):  # On CPU, XLA's own Max and Min drop NaN.
            wins = op("Gt" if node.op == "maximum" else "Lt", *args)
            return op("Select", op("Or", wins, op("Ne", x, x)), *args)
        if node.op in ("float", "int"):
            return self.cast(x, node.kind)
        if node.op == "mask":
            return self.cast(op("And", x, builder.constant(node.attr, self._counter)), Kind.BITS)
        if node.op == "shr":
            shifted = builder.shift_right(x, self._integer(node.attr))
            return op("And", shifted, self._integer((1 << (32 - node.attr)) - 1))
        if node.op == "binade":
            bits = op("And", builder.bitcast(x, torch.int32), self._integer(FLOAT32_EXPONENT_MASK))
            return builder.bitcast(bits, torch.float32)
        if node.op == "sign":
            above, below = (op(name, x, self._number(0)) for name in ("Gt", "Lt"))
            return op("Sub", self.cast(above, Kind.FLOAT), self.cast(below, Kind.FLOAT))
        if node.op == "lerp":
            start, end, weight = args
            near = op("Lt", weight, self._number(0.5))
            slope = op("Select", near, weight, op("Sub", weight, self._number(1)))
            return op(
                "Add", op("Select", near, start, end), op("Mul", slope, op("Sub", end, start))
            )
        if node.op == "round_to":
            return self._round(x, node.attr)
        assert node.op == "full", node.op
        return x

    def _reduce(self, node: Node, x: Lowered, shape: tuple[int, ...]) -> Op:
        dims = range(len(x.shape)) if node.attr is None else [node.attr]
        terms = x.op if node.op == "sum" else self._op("Mul", x.op, x.op)
        total = self._builder.reduce(terms, "Add", self._dtype, [d + x.stacked for d in dims])
        total = self._op("Reshape", total, sizes=self._sizes(shape, x.stacked))
        return total if node.op == "sum" else self._op("Sqrt", total)

    def _product(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> Op:
        op, narrow = self._op, node.attr
        a, b = (self._round(x.op, narrow) for x in (args if node.op == "matmul" else args[1:3]))
        # At default precision accelerators multiply in bfloat16 and accumulate in float32.
        result = op(
            "Dot", a, b, precision_config="default" if narrow is torch.bfloat16 else "highest"
        )
        if node.op == "addmm":
            x = self._round(self.expand(args[0], shape, False), narrow)
            result = op("Add", op("Mul", args[3].op, x), op("Mul", args[4].op, result))
        return self._round(result, narrow)

    def _round(self, x: Op, dtype: torch.dtype | None) -> Op:
        op, builder = self._op, self._builder
        if dtype is not torch.bfloat16:
            return builder.convert(builder.convert(x, dtype or self._dtype), self._dtype)
        # On the bits, because XLA deletes a conversion to bfloat16 and back.
        bits = builder.bitcast(builder.convert(x, torch.float32), torch.int32)
        odd = op("And", builder.shift_right(bits, self._integer(16)), self._integer(1))
        bits = op(
            "And", op("Add", op("Add", bits, self._integer(0x7FFF)), odd), self._integer(-(2**16))
        )
        rounded = builder.convert(builder.bitcast(bits, torch.float32), self._dtype)
        return op("Select", op("Eq", x, x), rounded, x)

    def dtype_of(self, kind: Kind) -> torch.dtype:
        return self._counter if kind is Kind.INT else torch_dtype(kind, self._dtype)

    def _sizes(self, shape: tuple[int, ...], stacked: bool) -> list[int]:
        return [self._rows] * stacked + list(shape)

    def _number(self, value: float) -> Op:
        return self._builder.constant(value, self._dtype)

    def _integer(self, value: int) -> Op:
        return self._builder.constant(value, torch.int32)

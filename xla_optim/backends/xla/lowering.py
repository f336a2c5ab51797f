"""Turns graph nodes into XLA ops."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from xla_optim.compat.xla_builder import Builder, XlaOp
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.interpreter import FLOAT32_EXPONENT_MASK, torch_dtype
from xla_optim.ir.primitives import COMPARISONS, LOGICAL, Combine, Op

_DIRECT = {
    op: op.name.capitalize()
    for op in (
        *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.NEG, Op.ABS, Op.XOR, *COMPARISONS, *LOGICAL),
        *(Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.FLOOR),
    )
} | {Op.IMUL: "Mul"}


class Lowered(NamedTuple):
    op: XlaOp
    shape: tuple[int, ...]
    stacked: bool = False  # Whether `op` has a leading axis of parameters before `shape`.

    @property
    def rank(self) -> int:
        return len(self.shape) + self.stacked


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
        self._builder, self._op = builder, builder.op
        self._dtype, self._shape, self._rows, self._counter = dtype, shape, rows, counter

    def run(self, nodes: Iterable[Node], values: dict[Node, Lowered]) -> None:
        for node in nodes:
            values[node] = self._lower(node, [values[arg] for arg in node.args])

    def expand(self, x: Lowered, shape: tuple[int, ...], stacked: bool) -> XlaOp:
        if (x.shape, x.stacked) == (shape, stacked):
            return x.op
        sizes = self._sizes(shape, stacked)
        axes = [0] * x.stacked + list(range(len(sizes) - len(x.shape), len(sizes)))
        return self._op("BroadcastInDim", x.op, sizes=sizes, dimensions=axes)

    def cast(self, op: XlaOp, kind: Kind) -> XlaOp:
        """Any real number as the type that nodes of `kind` have."""
        if kind is Kind.BOOL:
            return self._op("Ne", self._builder.convert(op, self._dtype), self._number(0))
        return self._builder.convert(op, self.dtype_of(kind))

    def dtype_of(self, kind: Kind) -> torch.dtype:
        return self._counter if kind is Kind.INT else torch_dtype(kind, self._dtype)

    def element_index(self, first: list[int], stacked: bool) -> Lowered:
        """One iota for each axis, because a reshaped iota would not shard."""
        starts = self._builder.constant(first if stacked else first[0], torch.int32)
        index = self.expand(Lowered(starts, (), stacked), self._shape, stacked)
        for dim in range(len(self._shape)):
            iota = self._builder.iota(self._sizes(self._shape, stacked), dim + stacked)
            stride = self._integer(math.prod(self._shape[dim + 1 :]) % 2**31)
            index = self._op("Add", index, self._op("Mul", iota, stride))
        return Lowered(index, self._shape, stacked)

    def total(self, combine: Combine, terms: Sequence[Lowered]) -> XlaOp:
        """Joins all elements of all the terms."""
        op, builder, dtype = self._op, self._builder, self._dtype

        def join(
            each: Callable[[XlaOp], XlaOp], how: str = "Add", kind: torch.dtype = dtype
        ) -> XlaOp:
            parts = [builder.reduce(each(x.op), how, kind, range(x.rank)) for x in terms]
            column = op("ConcatInDim", *(op("Reshape", x, sizes=[1]) for x in parts), dimension=0)
            return builder.reduce(column, how, kind, [0])

        if combine is Combine.SUM:
            return join(lambda x: x)
        if combine is Combine.LARGEST:
            # XLA's Max may drop a NaN. As integers, sizes keep their order and NaN is the largest.
            bits = torch.int64 if dtype is torch.float64 else torch.int32
            return builder.bitcast(
                join(lambda x: builder.bitcast(op("Abs", x), bits), "Max", bits), dtype
            )
        # Where the squares overflow, those of scaled elements do not.
        down, up, largest, inf = map(
            self._number, (2.0**-80, 2.0**80, torch.finfo(dtype).max, math.inf)
        )
        plain = op("Sqrt", join(lambda x: op("Square", x)))
        scaled = op("Sqrt", join(lambda x: op("Square", op("Mul", x, down))))
        large = op(
            "Select", op("Lt", scaled, inf), op("Min", op("Mul", scaled, up), largest), scaled
        )
        return op("Select", op("Lt", plain, inf), plain, large)

    def _lower(self, node: Node, args: list[Lowered]) -> Lowered:
        if node.op is Op.CONST:
            return Lowered(self._builder.constant(node.attr, self.dtype_of(node.kind)), ())
        shape = self._shape if node.dims is None else node.dims
        stacked = any(arg.stacked for arg in args)
        if node.op in _DIRECT:
            # The builder broadcasts scalars by itself.
            ops = [self.expand(x, shape, stacked) if x.rank else x.op for x in args]
            result = self._op(_DIRECT[node.op], *ops)
        elif node.op in _ELEMENTWISE:
            result = _ELEMENTWISE[node.op](
                self, node, *(self.expand(x, shape, stacked) for x in args)
            )
        else:
            result = _SHAPED[node.op](self, node, args, shape)
        return Lowered(result, shape, stacked)

    def _cast(self, node: Node, x: XlaOp) -> XlaOp:
        return self.cast(x, node.kind)

    def _mask(self, node: Node, x: XlaOp) -> XlaOp:
        return self.cast(
            self._op("And", x, self._builder.constant(node.attr, self._counter)), node.kind
        )

    def _shift(self, node: Node, x: XlaOp) -> XlaOp:
        shifted = self._builder.shift_right(x, self._integer(node.attr))
        return self._op("And", shifted, self._integer((1 << (32 - node.attr)) - 1))

    def _binade(self, node: Node, x: XlaOp) -> XlaOp:
        bits = self._builder.bitcast(x, torch.int32)
        bits = self._op("And", bits, self._integer(FLOAT32_EXPONENT_MASK))
        return self._builder.bitcast(bits, torch.float32)

    def _iota(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        return Lowering(self._builder, self._dtype, shape).element_index([0], False).op

    def _permute(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        lead = args[0].stacked
        return self._op(
            "Transpose", args[0].op, permutation=[0] * lead + [d + lead for d in node.attr]
        )

    def _reduce(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        (x,) = args
        dims = range(len(x.shape)) if node.attr is None else node.attr
        terms = x.op if node.op is Op.SUM else self._op("Mul", x.op, x.op)
        total = self._builder.reduce(terms, "Add", self._dtype, [d + x.stacked for d in dims])
        total = self._op("Reshape", total, sizes=self._sizes(shape, x.stacked))
        return total if node.op is Op.SUM else self._op("Sqrt", total)

    def _product(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        op, narrow = self._op, node.attr
        a, b = (self._round(x.op, narrow) for x in (args if node.op is Op.MATMUL else args[1:3]))
        # At default precision accelerators multiply in bfloat16 and accumulate in float32.
        precision = "default" if narrow is torch.bfloat16 else "highest"
        result = op("Dot", a, b, precision_config=precision)
        if node.op is Op.ADDMM:
            x = self._round(self.expand(args[0], shape, False), narrow)
            result = op("Add", op("Mul", args[3].op, x), op("Mul", args[4].op, result))
        return self._round(result, narrow)

    def _round(self, x: XlaOp, dtype: torch.dtype | None) -> XlaOp:
        op, builder = self._op, self._builder
        if dtype not in (torch.bfloat16, torch.float16):
            return builder.convert(builder.convert(x, dtype or self._dtype), self._dtype)
        # On the bits, because XLA deletes a conversion to 16 bits and back.
        info, narrow = torch.finfo(dtype), builder.convert(x, torch.float32)
        dropped = 23 + round(math.log2(info.eps))
        bits = builder.bitcast(narrow, torch.int32)
        odd = op("And", builder.shift_right(bits, self._integer(dropped)), self._integer(1))
        bits = op("Add", op("Add", bits, self._integer(2 ** (dropped - 1) - 1)), odd)
        bits = op("And", bits, self._integer(-(2**dropped)))
        rounded = builder.convert(builder.bitcast(bits, torch.float32), self._dtype)
        if dtype is torch.float16:  # It has a narrower range too.
            spacing = info.tiny * info.eps
            units = op("Abs", op("Mul", x, self._number(1 / spacing)))
            below = op("Floor", units)
            rest, is_odd = op("Sub", units, below), op("Rem", below, self._number(2))
            up = op(
                "Gt", op("Add", rest, op("Mul", is_odd, self._number(2**-24))), self._number(0.5)
            )
            tiny = op("Mul", op("Add", below, self.cast(up, Kind.FLOAT)), self._number(spacing))
            tiny = op("Select", op("Lt", x, self._number(0)), op("Neg", tiny), tiny)
            rounded = op("Select", op("Lt", op("Abs", x), self._number(info.tiny)), tiny, rounded)
            overflows = op("Gt", op("Abs", rounded), self._number(info.max))
            rounded = op("Select", overflows, op("Mul", x, self._number(math.inf)), rounded)
        return op("Select", op("Eq", x, x), rounded, x)

    def _sizes(self, shape: tuple[int, ...], stacked: bool) -> list[int]:
        return [self._rows] * stacked + list(shape)

    def _number(self, value: float) -> XlaOp:
        return self._builder.constant(value, self._dtype)

    def _integer(self, value: int) -> XlaOp:
        return self._builder.constant(value, torch.int32)


# These get their arguments broadcast to the result's shape.
_ELEMENTWISE: dict[Op, Any] = {
    Op.WHERE: lambda self, node, *args: self._op("Select", *args),
    Op.FULL: lambda self, node, x: x,
    Op.ROUND_TO: lambda self, node, x: self._round(x, node.attr),
    Op.TO_FLOAT: Lowering._cast,
    Op.TO_INT: Lowering._cast,
    Op.MASK: Lowering._mask,
    Op.SHR: Lowering._shift,
    Op.BINADE: Lowering._binade,
}
_SHAPED: dict[Op, Callable[..., XlaOp]] = {
    Op.IOTA: Lowering._iota,
    Op.PERMUTE: Lowering._permute,
    Op.SUM: Lowering._reduce,
    Op.NORM: Lowering._reduce,
    Op.MATMUL: Lowering._product,
    Op.ADDMM: Lowering._product,
}
PRIMITIVES = frozenset({*_DIRECT, *_ELEMENTWISE, *_SHAPED})

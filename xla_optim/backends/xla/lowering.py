"""Turns graph nodes into XLA ops."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from xla_optim.backends.xla import tuning
from xla_optim.compat.spmd import Tiling
from xla_optim.compat.xla_builder import Builder, XlaOp
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.interpreter import SEED_STRIDE, SEEDS, torch_dtype
from xla_optim.ir.primitives import COMPARISONS, LOGICAL, PRODUCTS, REDUCTIONS, Combine, Op

_DIRECT = {
    op: op.name.capitalize()
    for op in (
        *(Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW, Op.NEG, Op.ABS, Op.XOR, *COMPARISONS, *LOGICAL),
        *(Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.FLOOR),
    )
} | {Op.IMUL: "Mul", Op.IADD: "Add", Op.IAND: "And"}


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
        self._rounded: dict[XlaOp, torch.dtype] = {}  # The ops that need not be rounded again.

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
        """Converts any real type to the one that nodes of `kind` have."""
        if kind is Kind.BOOL:
            return self._op("Ne", self._builder.convert(op, self._dtype), self._number(0))
        return self._builder.convert(op, self.dtype_of(kind))

    def dtype_of(self, kind: Kind) -> torch.dtype:
        return self._counter if kind is Kind.INT else torch_dtype(kind, self._dtype)

    def blind_zero(self, stacked: bool) -> XlaOp:
        """Zeros that XLA cannot prove to be zero. Mixing them into a scalar or a vector keeps its
        arithmetic inside the kernel, where XLA would otherwise pass the result as an operand.
        """
        sizes = self._sizes(self._shape, stacked)
        iotas = [self._builder.iota(sizes, dim) for dim in range(len(sizes))]
        joined = functools.reduce(functools.partial(self._op, "Or"), iotas, self._integer(0))
        return self._builder.shift_right(joined, self._integer(31))

    def element_index(self, first: list[int], stacked: bool) -> Lowered:
        """Numbers the elements. It adds an iota per axis, because a reshaped one cannot shard."""
        starts = self._builder.constant(first if stacked else first[0], torch.int32)
        index = self.expand(Lowered(starts, (), stacked), self._shape, stacked)
        blind = self.blind_zero(stacked)
        for dim in range(len(self._shape)):
            iota = self._builder.iota(self._sizes(self._shape, stacked), dim + stacked)
            iota = self._op("Or", iota, blind)
            stride = self._integer(math.prod(self._shape[dim + 1 :]) % 2**31)
            index = self._op("Add", index, self._op("Mul", iota, stride))
        return Lowered(index, self._shape, stacked)

    def stack(
        self, rows: Sequence[Lowered], dtype: torch.dtype | None, tilings: Sequence[Tiling]
    ) -> Lowered:
        """Stacks the rows. If they have been rounded to a `dtype`, they are copied in that."""
        shape = rows[0].shape
        parts = [self._op("Reshape", x.op, sizes=[1, *shape]) for x in rows]
        parts = [self._builder.convert(x, dtype) for x in parts] if dtype else parts
        joined = self._op("ConcatInDim", *parts, dimension=0)
        return self.moved(Lowered(joined, shape, True), dtype, tilings)

    def moved(
        self, stack: Lowered, dtype: torch.dtype | None, tilings: Sequence[Tiling]
    ) -> Lowered:
        """Takes it through these tilings, in `dtype`. An axis of size 1 is never cut."""
        op = self._builder.convert(stack.op, dtype) if dtype else stack.op
        for tiling in tilings:
            op = self._builder.with_sharding(op, *tiling.for_shape((self._rows, *stack.shape)))
        if dtype:
            self._rounded[op := self._builder.convert(op, self._dtype)] = dtype
        return stack._replace(op=op)

    def total(self, combine: Combine, terms: Sequence[Lowered], *, wide: bool = False) -> XlaOp:
        """Joins all elements of all the terms. With `wide`, a norm is summed in float64."""
        op, builder, dtype, number = self._op, self._builder, self._dtype, self._number

        def join(each: Callable[[XlaOp], XlaOp], how: str, kind: torch.dtype = dtype) -> XlaOp:
            parts = [builder.reduce(each(x.op), how, kind, range(x.rank)) for x in terms]
            column = op("ConcatInDim", *(op("Reshape", x, sizes=[1]) for x in parts), dimension=0)
            return builder.reduce(column, how, kind, [0])

        def norm(each: Callable[[XlaOp], XlaOp], kind: torch.dtype = dtype) -> XlaOp:
            return op("Sqrt", join(lambda x: op("Square", each(x)), "Add", kind))

        if combine is Combine.SUM:
            return join(lambda x: x, "Add")
        if combine is Combine.LARGEST and dtype is torch.float64:  # A TPU cannot take its bits.
            has_nan = join(lambda x: op("Ne", x, x), "Or", torch.bool)
            return op("Select", has_nan, number(math.nan), join(lambda x: op("Abs", x), "Max"))
        if combine is Combine.LARGEST:
            # XLA's Max may drop a NaN. As integers, sizes keep their order and NaN is the largest.
            bits = join(lambda x: builder.bitcast(op("Abs", x), torch.int32), "Max", torch.int32)
            return builder.bitcast(bits, dtype)
        # Squares of finite numbers may overflow, so they are also summed in float64, or scaled.
        largest, inf = number(torch.finfo(dtype).max), number(math.inf)
        if wide and dtype is torch.float32:
            exact = norm(lambda x: builder.convert(x, torch.float64), torch.float64)
            is_finite = op("Lt", exact, builder.convert(inf, torch.float64))
            narrow = builder.convert(exact, dtype)
            return op("Select", is_finite, op("Min", narrow, largest), narrow)
        plain, scaled = norm(lambda x: x), norm(lambda x: op("Mul", x, number(2.0**-80)))
        rescaled = op("Min", op("Mul", scaled, number(2.0**80)), largest)
        large = op("Select", op("Lt", scaled, inf), rescaled, scaled)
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
            ops = [self.expand(x, shape, stacked) for x in args]
            result = _ELEMENTWISE[node.op](self, node, *ops)
        else:
            result = _SHAPED[node.op](self, node, args, shape)
        return Lowered(result, shape, stacked)

    def _seed(self, node: Node, x: XlaOp) -> XlaOp:
        op = self._op
        seeds, stride = (self._builder.constant(n, self._counter) for n in (SEEDS, SEED_STRIDE))
        folded = op("Add", x, op("Mul", op("Div", x, seeds), stride))
        return op("And", self.cast(folded, node.kind), self._integer(SEEDS - 1))

    def _shift(self, node: Node, x: XlaOp) -> XlaOp:
        builder = self._builder
        unsigned, bits = (builder.bitcast(y, torch.uint32) for y in (x, self._integer(node.attr)))
        return builder.bitcast(builder.shift_right(unsigned, bits), torch.int32)

    def _iota(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        return Lowering(self._builder, self._dtype, shape).element_index([0], False).op

    def _reshape(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        result = self._op("Reshape", args[0].op, sizes=self._sizes(shape, args[0].stacked))
        if args[0].op in self._rounded:
            self._rounded[result] = self._rounded[args[0].op]
        return result

    def _every_nth(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        (x,), count = args, math.prod(args[0].shape)
        flat = self._op("Reshape", x.op, sizes=self._sizes((count,), x.stacked))
        return self._op(
            "SliceInDim",
            flat,
            start_index=0,
            limit_index=count,
            dimno=int(x.stacked),
            stride=node.attr,
        )

    def _permute(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        lead = args[0].stacked
        order = [0] * lead + [dim + lead for dim in node.attr]
        result = self._op("Transpose", args[0].op, permutation=order)
        if args[0].op in self._rounded:
            self._rounded[result] = self._rounded[args[0].op]
        return result

    def _reduce(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        (x,), op, builder = args, self._op, self._builder
        dims = range(len(x.shape)) if node.attr is None else node.attr
        axes, sizes = [dim + x.stacked for dim in dims], self._sizes(shape, x.stacked)
        if node.op is Op.MAX:  # XLA's Max may drop a NaN, so a second reduction looks for one.
            largest = builder.reduce(x.op, "Max", self._dtype, axes, start=-math.inf)
            has_nan = builder.reduce(op("Ne", x.op, x.op), "Or", torch.bool, axes)
            nan = op("Add", largest, self._number(math.nan))
            return op("Reshape", op("Select", has_nan, nan, largest), sizes=sizes)
        terms = x.op if node.op is Op.SUM else op("Mul", x.op, x.op)
        total = op("Reshape", builder.reduce(terms, "Add", self._dtype, axes), sizes=sizes)
        return total if node.op is Op.SUM else op("Sqrt", total)

    def _product(self, node: Node, args: list[Lowered], shape: tuple[int, ...]) -> XlaOp:
        op, builder, narrow = self._op, self._builder, node.attr
        stacked = any(arg.stacked for arg in args)
        # Products of 16-bit numbers are exact in float32, where they are summed.
        is_mixed = narrow in (torch.bfloat16, torch.float16) and tuning.current().has_mixed_products
        operand_dtype = narrow if is_mixed else self._dtype
        operands = []
        for x in args if node.op is Op.MATMUL else args[1:3]:
            own = (*shape[:-2], *x.shape[-2:])
            exact = self._round(self.expand(x, own, stacked), narrow)
            operands.append(builder.convert(exact, operand_dtype))
        result = builder.matmul(operands[0], operands[1], self._dtype)
        if node.op is Op.ADDMM:
            x, beta, alpha = (self.expand(args[i], shape, stacked) for i in (0, 3, 4))
            result = op("Add", op("Mul", beta, self._round(x, narrow)), op("Mul", alpha, result))
        return self._round(result, narrow)

    def _round(self, x: XlaOp, dtype: torch.dtype | None) -> XlaOp:
        builder = self._builder
        if dtype is None or self._rounded.get(x) is dtype:
            return x
        # XLA deletes a conversion to fewer bits and back, but not a reduction of precision.
        exact = builder.reduce_precision(x, dtype) if dtype.itemsize < self._dtype.itemsize else x
        if dtype is torch.float16:  # That flushes float16's subnormals, so they are rounded here.
            tiny = self._op("Lt", self._op("Abs", x), self._number(torch.finfo(dtype).tiny))
            shift = self._number(0.75)  # Floats from 0.5 to 1 are spaced like those subnormals.
            shifted = builder.reduce_precision(self._op("Add", x, shift), torch.float32)
            exact = self._op("Select", tiny, self._op("Sub", shifted, shift), exact)
        result = builder.convert(builder.convert(exact, dtype), self._dtype)
        self._rounded[result] = dtype
        return result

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
    **dict.fromkeys((Op.TO_FLOAT, Op.TO_INT), lambda self, node, x: self.cast(x, node.kind)),
    Op.SEED: Lowering._seed,
    Op.SHR: Lowering._shift,
    Op.SIGN_MASK: lambda self, node, x: self._builder.shift_right(x, self._integer(31)),
    Op.AS_BITS: lambda self, node, x: self._builder.bitcast(x, torch.int32),
    Op.FROM_BITS: lambda self, node, x: self._builder.bitcast(x, torch.float32),
}
_SHAPED: dict[Op, Callable[..., XlaOp]] = {
    Op.IOTA: Lowering._iota,
    Op.RESHAPE: Lowering._reshape,
    Op.PERMUTE: Lowering._permute,
    Op.EVERY_NTH: Lowering._every_nth,
    **dict.fromkeys(REDUCTIONS, Lowering._reduce),
    **dict.fromkeys(PRODUCTS, Lowering._product),
}
PRIMITIVES = frozenset({*_DIRECT, *_ELEMENTWISE, *_SHAPED})

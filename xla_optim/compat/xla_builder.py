"""Builds XLA computations op by op."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from xla_optim.compat import xla_instructions
from xla_optim.compat.xla_runtime import TYPE_NAMES, bindings, narrows_float32, parse_shape

XlaOp: TypeAlias = Any
Computation: TypeAlias = Any


class Builder:
    """Builds one XLA computation. `xla_builder.Op` lacks ops that the bindings have."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._builder = bindings()._xla_op_create_builder(name)
        self._create = bindings()._xla_op_create
        self._parameters = 0
        self._constants: dict[object, XlaOp] = {}

    def parameter(self, dtype: torch.dtype, shape: Sequence[int]) -> XlaOp:
        self._parameters += 1
        return bindings()._xla_op_param(self._builder, self._parameters - 1, _shape(dtype, shape))

    def op(self, name: str, *operands: XlaOp, **attributes: Any) -> XlaOp:
        return self._create(self._builder, name, operands, attributes)

    def constant(self, value: Any, dtype: torch.dtype) -> XlaOp:
        key = (repr(value), dtype)
        if key not in self._constants:
            tensor = torch.tensor(value, dtype=dtype, device="cpu")
            if dtype is torch.float32 and narrows_float32():
                op = self.bitcast(self.op("Constant", value=tensor.view(torch.int32)), dtype)
            else:
                op = self.op("Constant", value=tensor)
            self._constants[key] = op
        return self._constants[key]

    def convert(self, x: XlaOp, dtype: torch.dtype) -> XlaOp:
        return self.op("Convert", x, to_type=TYPE_NAMES[dtype])

    def bitcast(self, x: XlaOp, dtype: torch.dtype) -> XlaOp:
        return self.op("BitcastConvert", x, to_type=TYPE_NAMES[dtype])

    def shift_right(self, x: XlaOp, bits: XlaOp) -> XlaOp:
        return self.op("ShifRight", x, bits)  # The binding's own spelling.

    def iota(self, shape: Sequence[int], dim: int) -> XlaOp:
        return self.op("Iota", shape=_shape(torch.int32, shape), iota_dimension=dim)

    def reduce(
        self, x: XlaOp, combine: str, dtype: torch.dtype, dims: Sequence[int], start: float = 0
    ) -> XlaOp:
        combiner = _combiner(combine, dtype)
        return self.op(
            "Reduce", x, self.constant(start, dtype), computation=combiner, dimensions=list(dims)
        )

    def matmul(self, a: XlaOp, b: XlaOp, dtype: torch.dtype) -> XlaOp:
        """Of matrices with equal leading axes, summed in `dtype`."""
        types = (self._type(a), self._type(b))
        return self.op("Call", a, b, computation=xla_instructions.matmul(*types, dtype))

    def reduce_precision(self, x: XlaOp, dtype: torch.dtype) -> XlaOp:
        return self.op(
            "Call", x, computation=xla_instructions.reduce_precision(self._type(x), dtype)
        )

    def with_sharding(self, x: XlaOp, tiles: tuple[int, ...], devices: tuple[int, ...]) -> XlaOp:
        marking = xla_instructions.with_sharding(self._type(x), tiles, devices)
        return self.op("Call", x, computation=marking)

    def _type(self, x: XlaOp) -> tuple[torch.dtype, tuple[int, ...]]:
        return parse_shape(bindings()._xla_op_shape(x))

    def build(self, root: XlaOp) -> Computation:
        return bindings()._xla_op_build(self._name, root)


@functools.cache
def _combiner(op: str, dtype: torch.dtype) -> Computation:
    builder = Builder(op.lower())
    return builder.build(builder.op(op, builder.parameter(dtype, ()), builder.parameter(dtype, ())))


def _shape(dtype: torch.dtype, sizes: Sequence[int]) -> dict[str, Any]:
    return {"type": TYPE_NAMES[dtype], "sizes": tuple(sizes)}

"""The little computations between an update's phases."""

import functools

import torch
from torch import Tensor

from xla_optim.backends.platform import split_globals
from xla_optim.backends.xla.computation import TensorType, load, lock
from xla_optim.backends.xla.lowering import Lowered, Lowering
from xla_optim.compat import xla_runtime
from xla_optim.compat.xla_builder import Builder, Computation
from xla_optim.ir.graph import Node
from xla_optim.ir.primitives import Combine


def evaluate(
    outputs: tuple[Node, ...], global_numbers: list[Tensor], dtype: torch.dtype
) -> list[Tensor]:
    with lock:
        computation = _scalar_maths(
            outputs, tuple(map(xla_runtime.device_type, global_numbers)), dtype
        )
    return xla_runtime.call("xla::step_reports", computation, global_numbers)


def total(combine: Combine, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    with lock:
        computation = _total(combine, tuple(map(xla_runtime.device_type, tensors)), dtype)
    return xla_runtime.call("xla::step_total", computation, tensors)[0]


@functools.lru_cache(maxsize=64)
def _scalar_maths(
    outputs: tuple[Node, ...], types: tuple[TensorType, ...], dtype: torch.dtype
) -> Computation:
    builder = Builder("xla_optim_reports")
    lowering, (inputs, computed) = Lowering(builder, dtype), split_globals(outputs)
    values = {}
    for node, stored in zip(inputs, types, strict=True):
        number = builder.op("Reshape", builder.parameter(*stored), sizes=[])
        values[node] = Lowered(lowering.cast(number, node.kind), ())
    lowering.run(computed, values)
    return builder.build(builder.op("Tuple", *(values[node].op for node in outputs)))


@functools.lru_cache(maxsize=64)
def _total(combine: Combine, types: tuple[TensorType, ...], dtype: torch.dtype) -> Computation:
    builder = Builder("xla_optim_total")
    terms = [load(builder, builder.parameter(*stored), stored, dtype) for stored in types]
    return builder.build(builder.op("Tuple", Lowering(builder, dtype).total(combine, terms)))

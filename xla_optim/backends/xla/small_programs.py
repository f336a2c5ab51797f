"""The little computations between an update's phases."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from xla_optim.backends.xla.computation import TensorType, load, lock
from xla_optim.backends.xla.lowering import Lowered, Lowering
from xla_optim.compat import xla_runtime
from xla_optim.compat.xla_builder import Builder, Computation
from xla_optim.ir.graph import Node, schedule
from xla_optim.ir.primitives import Combine
from xla_optim.ir.settings import Number


def evaluate(
    outputs: tuple[Node, ...],
    inputs: Mapping[Node, Number],
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    tensors = {node: x.to(device) for node, x in inputs.items() if isinstance(x, Tensor)}
    from_host = {node: x for node, x in inputs.items() if node not in tensors}
    operands = list(tensors.values())
    if from_host:
        vector = torch.tensor(list(from_host.values()), dtype=dtype, device="cpu")
        # As integers, the numbers are safe from XLA_USE_BF16.
        vector = vector.view(torch.int32) if dtype is torch.float32 else vector
        operands.append(xla_runtime.upload(vector, device))
    types = tuple(map(xla_runtime.device_type, operands))
    with lock:
        computation = _scalar_maths(outputs, tuple(tensors), tuple(from_host), types, dtype)
    return xla_runtime.call("xla::step_numbers", computation, operands)


def total(combine: Combine, tensors: list[Tensor], dtype: torch.dtype) -> Tensor:
    with lock:
        computation = _total(combine, tuple(map(xla_runtime.device_type, tensors)), dtype)
    return xla_runtime.call("xla::step_total", computation, tensors)[0]


@functools.lru_cache(maxsize=64)
def _scalar_maths(
    outputs: tuple[Node, ...],
    on_device: tuple[Node, ...],
    from_host: tuple[Node, ...],
    types: tuple[TensorType, ...],
    dtype: torch.dtype,
) -> Computation:
    builder = Builder("xla_optim_numbers")
    lowering, operands = Lowering(builder, dtype), [builder.parameter(*each) for each in types]
    if from_host:
        vector = builder.bitcast(operands.pop(), dtype)
        operands += [
            builder.op("SliceInDim", vector, start_index=i, limit_index=i + 1, dimno=0, stride=1)
            for i in range(len(from_host))
        ]
    values = {
        node: Lowered(lowering.cast(builder.op("Reshape", operand, sizes=[]), node.kind), ())
        for node, operand in zip((*on_device, *from_host), operands, strict=True)
    }
    lowering.run(schedule(outputs, values), values)
    return builder.build(builder.op("Tuple", *(values[node].op for node in outputs)))


@functools.lru_cache(maxsize=64)
def _total(combine: Combine, types: tuple[TensorType, ...], dtype: torch.dtype) -> Computation:
    builder = Builder("xla_optim_total")
    terms = [load(builder, builder.parameter(*stored), stored, dtype) for stored in types]
    return builder.build(builder.op("Tuple", Lowering(builder, dtype).total(combine, terms)))

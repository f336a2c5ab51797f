"""Three XLA instructions that torch_xla's builder lacks, as computations of their own.

torch_xla takes them as serialized `HloModuleProto`s, whose schema it does not ship. The numbers
below are that schema's fields.
"""

import functools
import math
from typing import Any, TypeAlias

import torch

from xla_optim.compat.xla_runtime import bindings

TensorType: TypeAlias = tuple[torch.dtype, tuple[int, ...]]
_Message: TypeAlias = list[tuple[int, Any]]

_ELEMENT_TYPES = {
    torch.float16: 10,
    torch.float32: 11,
    torch.float64: 12,
    torch.bfloat16: 16,
    torch.bool: 1,
    torch.int32: 4,
}
_DEFAULT, _HIGHEST = 0, 2


@functools.lru_cache(maxsize=256)
def matmul(a: TensorType, b: TensorType, dtype: torch.dtype) -> Any:
    *batch, rows, _ = a[1]
    contracted = [(1, len(batch) + 1), (2, len(batch))]
    axes = [*contracted, *((side, axis) for side in (3, 4) for axis in range(len(batch)))]
    # At default precision, accelerators would round wider operands to bfloat16.
    precision = [(1, _DEFAULT if a[0] is torch.bfloat16 else _HIGHEST)] * 2
    return _computation(
        "dot", [a, b], (dtype, (*batch, rows, b[1][-1])), [(30, axes), (51, precision)]
    )


@functools.lru_cache(maxsize=256)
def reduce_precision(x: TensorType, dtype: torch.dtype) -> Any:
    info = torch.finfo(dtype)
    mantissa = -round(math.log2(info.eps))
    return _computation(
        "reduce-precision", [x], x, [(18, info.bits - 1 - mantissa), (19, mantissa)]
    )


@functools.lru_cache(maxsize=256)
def with_sharding(x: TensorType, tiles: tuple[int, ...], devices: tuple[int, ...]) -> Any:
    """What `mark_sharding` puts into a program."""
    replicas = len(devices) // math.prod(tiles)
    sizes = (*tiles, replicas) if replicas > 1 else tiles
    tiled = [(1, 3), *((3, x) for x in sizes), *((4, x) for x in devices), (6, int(replicas > 1))]
    sharding = tiled if math.prod(tiles) > 1 else []
    return _computation("custom-call", [x], x, [(28, "Sharding"), (40, sharding), (77, 1)])


def _computation(
    opcode: str, operands: list[TensorType], result: TensorType, fields: _Message
) -> Any:
    root, name = len(operands) + 1, f"{opcode}.{len(operands) + 2}"
    instructions = [
        [(1, f"x.{i + 1}"), (2, "parameter"), (3, _shape(x)), (9, i), (35, i + 1)]
        for i, x in enumerate(operands)
    ]
    uses = [(36, i + 1) for i in range(len(operands))]
    instructions.append(
        [(1, f"y.{root}"), (2, opcode), (3, _shape(result)), (35, root), *uses, *fields]
    )
    names = [(3, f"x{i}") for i in range(len(operands))]
    signature = [*((1, _shape(x)) for x in operands), (2, _shape(result)), *names]
    body = [(1, name), *((2, x) for x in instructions), (4, signature), (5, root + 1), (6, root)]
    module = [(1, name), (2, name), (3, body), (4, signature), (6, root + 1)]
    return bindings()._xla_op_computation_from_module_proto(name, _encode(module))


def _shape(tensor: TensorType) -> _Message:
    dtype, sizes = tensor
    layout = [(1, axis) for axis in reversed(range(len(sizes)))]
    dynamic = [(6, 0)] * len(sizes)
    return [(2, _ELEMENT_TYPES[dtype]), *((3, size) for size in sizes), (5, layout), *dynamic]


def _encode(message: _Message) -> bytes:
    parts = []
    for field, value in message:
        if isinstance(value, int):
            parts += [_varint(field << 3), _varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else _encode(value)
            parts += [_varint(field << 3 | 2), _varint(len(data)), data]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)

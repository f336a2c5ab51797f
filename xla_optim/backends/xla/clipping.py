"""The norm of many gradients, and their scaling by it, as one lazy node."""

import functools
import math
import operator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from xla_optim.backends.xla.computation import TensorType, lock
from xla_optim.compat import xla_runtime, xla_writes
from xla_optim.compat.xla_builder import Builder, Computation, XlaOp

_EPSILON = 1e-6  # The one in torch.nn.utils.clip_grad_norm_.
_form = operator.attrgetter("shape", "dtype")


class Task(NamedTuple):
    norm_type: float | None  # None if the norm is given.
    # What a norm of NaN does to the gradients, or None to leave them alone in any case.
    on_nan: Literal["spread", "keep"] | None


def run(task: Task, grads: list[Tensor], limit: float = 0, norm: Tensor | None = None) -> Tensor:
    """Returns the norm, having scaled the gradients in place if the task says so."""
    operands = [*grads, *([] if norm is None else [norm])]
    with lock:
        computation = _computation(task, tuple(map(_form, operands)), len(grads))
    if task.on_nan:
        # The limit goes up as a vector of integers, which torch_xla neither inlines nor narrows.
        bits = torch.tensor([limit], dtype=torch.float32, device="cpu").view(torch.int32)
        operands.append(xla_runtime.upload(bits, grads[0].device))
    *scaled, total = xla_writes.record("xla::clip_grad_norm", computation, operands)
    if scaled:
        xla_writes.replace_temporaries(grads, scaled)
    return xla_writes.wrap(total)


@functools.lru_cache(maxsize=64)
def _computation(
    task: Task, forms: tuple[tuple[torch.Size, torch.dtype], ...], count: int
) -> Computation:
    builder = Builder("xla_optim_clip")
    types: list[TensorType] = [(dtype, tuple(shape)) for shape, dtype in forms]
    limit_types: list[TensorType] = [(torch.int32, (1,))] if task.on_nan else []
    # `record` hands the operands over last to first.
    inputs = [builder.parameter(*each) for each in reversed(types + limit_types)][::-1]
    dtype = functools.reduce(torch.promote_types, (dtype for dtype, _ in types[:count]))
    wide = torch.promote_types(dtype, torch.float32)
    if task.norm_type is None:
        total, dtype = builder.op("Reshape", inputs[count], sizes=[]), types[count][0]
    else:
        norms = []
        for grad, (own, shape) in zip(inputs, types, strict=False):
            norm = _norm(builder, builder.convert(grad, wide), len(shape), task.norm_type, wide)
            # torch keeps each tensor's norm in that tensor's dtype.
            norms.append(builder.op("Reshape", builder.convert(norm, own), sizes=[1]))
        column = builder.op("ConcatInDim", *(builder.convert(x, wide) for x in norms), dimension=0)
        total = builder.convert(_norm(builder, column, 1, task.norm_type, wide), dtype)
    if not task.on_nan:
        return builder.build(builder.op("Tuple", total))

    limit = builder.bitcast(builder.op("Reshape", inputs[-1], sizes=[]), torch.float32)
    divisor = builder.op("Add", builder.convert(total, wide), builder.constant(_EPSILON, wide))
    factor = builder.op("Div", builder.convert(limit, wide), divisor)
    one = builder.constant(1, wide)
    if task.on_nan == "keep":
        factor = builder.op("Select", builder.op("Lt", factor, one), factor, one)
    else:
        factor = builder.op("Select", builder.op("Gt", factor, one), one, factor)
    scaled = [
        builder.convert(builder.op("Mul", builder.convert(grad, wide), factor), own)
        for grad, (own, _) in zip(inputs[:count], types, strict=False)
    ]
    return builder.build(builder.op("Tuple", *scaled, total))


def _norm(builder: Builder, x: XlaOp, rank: int, order: float, dtype: torch.dtype) -> XlaOp:
    """As torch's norms do, it may overflow. `Lowering.total` spends a second sum to avoid that."""
    op, dims = builder.op, range(rank)
    if math.isinf(order):
        how, start = ("Max", 0.0) if order > 0 else ("Min", math.inf)
        has_nan = builder.reduce(op("Ne", x, x), "Or", torch.bool, dims)  # Max may drop a NaN.
        extreme = builder.reduce(op("Abs", x), how, dtype, dims, start)
        return op("Select", has_nan, builder.constant(math.nan, dtype), extreme)
    if order == 0:
        terms = builder.convert(op("Ne", x, builder.constant(0, dtype)), dtype)
        return builder.reduce(terms, "Add", dtype, dims)
    if order == 1:
        return builder.reduce(op("Abs", x), "Add", dtype, dims)
    if order == 2:
        return op("Sqrt", builder.reduce(op("Square", x), "Add", dtype, dims))
    terms = op("Pow", op("Abs", x), builder.constant(order, dtype))
    return op("Pow", builder.reduce(terms, "Add", dtype, dims), builder.constant(1 / order, dtype))

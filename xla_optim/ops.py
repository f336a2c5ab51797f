"""The primitives that rules are written with, besides ``+ - * / **``, comparisons and ``& | ~``.

Each takes the rule's values or Python numbers, and broadcasts as torch does.
"""

import torch

from xla_optim.ir.graph import Level, Operand, Value, apply, broadcast, tensor_op
from xla_optim.ir.primitives import Op

__all__ = [
    "addmm",
    "bias_correction",
    "exp",
    "expm1",
    "full_like",
    "lerp",
    "log",
    "matmul",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "sign",
    "sqrt",
    "sum",
    "where",
    "zeros",
    "zeros_like",
]


def sqrt(x: Operand) -> Value:
    return apply(Op.SQRT, x)


def exp(x: Operand) -> Value:
    return apply(Op.EXP, x)


def expm1(x: Operand) -> Value:
    return apply(Op.EXPM1, x)


def log(x: Operand) -> Value:
    return apply(Op.LOG, x)


def sign(x: Operand) -> Value:
    """-1, 0 or 1. As in torch, the sign of NaN is 0."""
    return apply(Op.SIGN, x)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two, or NaN if either is."""
    return apply(Op.MAXIMUM, a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two, or NaN if either is."""
    return apply(Op.MINIMUM, a, b)


def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """The one way to decide on a value. A NaN in the branch not taken has no effect."""
    return apply(Op.WHERE, condition, if_true, if_false)


def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    """``start + weight * (end - start)``, exact at both ends."""
    return apply(Op.LERP, start, end, weight)


def bias_correction(beta: Operand, step: Operand) -> Value:
    """``1 - beta**step``, without the cancellation that it suffers in float32."""
    return -expm1(step * log(beta))


def full_like(x: Value, fill: Operand) -> Value:
    return tensor_op(Op.FULL, [fill], x.node.dims)


def zeros_like(x: Value) -> Value:
    return full_like(x, 0.0)


def zeros(shape: tuple[int, ...]) -> Value:
    return tensor_op(Op.FULL, [0.0], tuple(shape))


def sum(x: Value, dim: int | None = None) -> Value:
    """The sum of everything, or along `dim`, which stays with size 1."""
    return _reduce(Op.SUM, x, dim)


def mean(x: Value, dim: int | None = None) -> Value:
    return sum(x, dim) / (x.numel() if dim is None else x.shape[dim])


def norm(x: Value, dim: int | None = None) -> Value:
    """The Euclidean norm of everything, or along `dim`, which stays with size 1."""
    return _reduce(Op.NORM, x, dim)


def matmul(a: Value, b: Value, *, dtype: torch.dtype | None = None) -> Value:
    """The product of two matrices. With `dtype`, operands and result are rounded to it."""
    return tensor_op(Op.MATMUL, [a, b], _product_shape(a, b), dtype)


def addmm(
    x: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand, dtype: torch.dtype | None = None
) -> Value:
    """``beta * x + alpha * matmul(a, b)``, where `dtype` rounds the result only once."""
    dims = _product_shape(a, b)
    if broadcast(x.shape, dims) != dims:
        raise ValueError(f"addmm cannot add shape {x.shape} to a product of shape {dims}")
    return tensor_op(Op.ADDMM, [x, a, b, beta, alpha], dims, dtype)


def _product_shape(a: Value, b: Value) -> tuple[int, int]:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"Cannot multiply matrices of shapes {a.shape} and {b.shape}")
    return a.shape[0], b.shape[1]


def _reduce(op: Op, x: Value, dim: int | None) -> Value:
    if x.node.level is not Level.TENSOR:
        raise TypeError(f"{op.name.lower()} takes a tensor, not a number")
    if dim is None:
        return tensor_op(op, [x], ())
    shape = x.shape
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"{op.name.lower()} got dim={dim} for shape {shape}")
    dim %= len(shape)
    return tensor_op(op, [x], (*shape[:dim], 1, *shape[dim + 1 :]), (dim,))

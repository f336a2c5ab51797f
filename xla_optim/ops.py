"""The primitives that rules are written with, besides ``+ - * / **``, comparisons and ``& | ~``.

Each takes the rule's values or Python numbers, and broadcasts as torch does.
"""

import functools
import math
from collections.abc import Callable
from typing import ParamSpec, TypeAlias

import torch

from xla_optim.ir import graph
from xla_optim.ir.graph import Operand, Value, apply, broadcast, product_shape, tensor_op
from xla_optim.ir.primitives import Combine, Op

__all__ = [
    "addmm",
    "bias_correction",
    "every_nth",
    "exp",
    "expm1",
    "full_like",
    "lerp",
    "log",
    "matmul",
    "max",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "round_to",
    "sign",
    "sqrt",
    "sum",
    "sum_all",
    "where",
    "zeros",
    "zeros_like",
]

Axes: TypeAlias = int | tuple[int, ...] | None
_Arguments = ParamSpec("_Arguments")


def _primitive(function: Callable[_Arguments, Value]) -> Callable[_Arguments, Value]:
    """Puts the primitive's name before any complaint about its arguments."""

    @functools.wraps(function)
    def named(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Value:
        try:
            return function(*args, **kwargs)
        except (TypeError, ValueError, IndexError) as error:
            error.args = (f"ops.{function.__name__}: {error}",)
            raise

    return named


@_primitive
def sqrt(x: Operand) -> Value:
    return apply(Op.SQRT, x)


@_primitive
def exp(x: Operand) -> Value:
    return apply(Op.EXP, x)


@_primitive
def expm1(x: Operand) -> Value:
    return apply(Op.EXPM1, x)


@_primitive
def log(x: Operand) -> Value:
    return apply(Op.LOG, x)


@_primitive
def sign(x: Operand) -> Value:
    """-1, 0 or 1. As in torch, the sign of NaN is 0."""
    return apply(Op.SIGN, x)


@_primitive
def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two, or NaN if either is."""
    return apply(Op.MAXIMUM, a, b)


@_primitive
def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two, or NaN if either is."""
    return apply(Op.MINIMUM, a, b)


@_primitive
def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """The one way to decide on a value. A NaN in the branch not taken has no effect."""
    return apply(Op.WHERE, condition, if_true, if_false)


@_primitive
def lerp(start: Operand, end: Operand, weight: Operand) -> Value:
    """``start + weight * (end - start)``, exact at both ends."""
    return apply(Op.LERP, start, end, weight)


@_primitive
def bias_correction(beta: Operand, step: Operand) -> Value:
    """``1 - beta**step``, without the cancellation that it suffers in float32."""
    return -expm1(step * log(beta))


@_primitive
def round_to(x: Operand, dtype: torch.dtype) -> Value:
    """The nearest number that `dtype` can hold. Arithmetic on it goes on at full width."""
    return graph.round_to(x, _float_dtype(dtype))


@_primitive
def full_like(x: Value, fill: Operand) -> Value:
    return tensor_op(Op.FULL, [fill], graph.as_node(x).dims)


@_primitive
def zeros_like(x: Value) -> Value:
    return tensor_op(Op.FULL, [0.0], graph.as_node(x).dims)


@_primitive
def zeros(shape: tuple[int, ...]) -> Value:
    return tensor_op(Op.FULL, [0.0], tuple(torch.empty(tuple(shape), device="meta").shape))


@_primitive
def every_nth(x: Value, n: int) -> Value:
    """``x.flatten()[::n]``."""
    if not graph.is_tensor(x) or n < 1:
        raise ValueError(f"expected a tensor and a step from 1 up, not {n}")
    return tensor_op(Op.EVERY_NTH, [x], (len(range(0, x.numel(), n)),), int(n))


@_primitive
def sum(x: Value, dim: Axes = None) -> Value:
    """The sum of everything, or along one or several dimensions, which stay with size 1."""
    return _reduce(Op.SUM, x, dim)


@_primitive
def mean(x: Value, dim: Axes = None) -> Value:
    """As `sum`, divided by the number of terms."""
    total = _reduce(Op.SUM, x, dim)
    return total / math.prod(x.shape[axis] for axis in total.node.attr or range(x.ndim))


@_primitive
def norm(x: Value, dim: Axes = None) -> Value:
    """The Euclidean norm, over dimensions as in `sum`."""
    return _reduce(Op.NORM, x, dim)


@_primitive
def max(x: Value, dim: Axes = None) -> Value:
    """The largest element, or NaN if any is, over dimensions as in `sum`."""
    return _reduce(Op.MAX, x, dim)


@_primitive
def sum_all(x: Operand, name: str) -> Value:
    """The sum of `x` over its elements and over every parameter that has a gradient.

    `name` tells it from the rule's other such sums, in all groups and for all shapes.
    """
    if not isinstance(name, str):
        raise TypeError(f"the name must be text, not {name!r}")
    terms = x if graph.is_tensor(x) else tensor_op(Op.FULL, [x], ())
    return graph.total(f"sum {name}", Combine.SUM, Value(graph.as_node(terms)))


@_primitive
def matmul(a: Value, b: Value, *, dtype: torch.dtype | None = None) -> Value:
    """``a @ b``, for matrices or batches. With `dtype`, operands and result are rounded to it."""
    dims = product_shape("matmul", a, b)
    return tensor_op(Op.MATMUL, [a, b], dims, dtype and _float_dtype(dtype))


@_primitive
def addmm(
    x: Value, a: Value, b: Value, *, beta: Operand, alpha: Operand, dtype: torch.dtype | None = None
) -> Value:
    """``beta * x + alpha * matmul(a, b)``, where `dtype` rounds the result only once."""
    dims = product_shape("addmm", a, b)
    if broadcast(graph.as_node(x).dims, dims) != dims:
        raise ValueError(f"cannot add shape {x.shape} to a product of shape {dims}")
    return tensor_op(Op.ADDMM, [x, a, b, beta, alpha], dims, dtype and _float_dtype(dtype))


def _float_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        raise TypeError(f"expected a floating-point dtype of 16 bits or more, not {dtype!r}")
    return dtype


def _reduce(op: Op, x: Value, dim: Axes) -> Value:
    if not graph.is_tensor(x):
        raise TypeError("expected a tensor, not a number")
    if dim is None:
        return tensor_op(op, [x], ())
    given = dim if isinstance(dim, tuple | list) else (dim,)
    axes = sorted(graph.axis("it", each, x.shape) for each in given)
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"expected one or more different dimensions, not {dim}")
    dims = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return tensor_op(op, [x], dims, tuple(axes))

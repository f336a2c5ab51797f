"""Runs graph nodes directly: on float64 NumPy values, or on torch tensors."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.compat.tensors import element_index
from xla_optim.ir.graph import Kind, Node
from xla_optim.ir.primitives import COMPARISONS, PRODUCTS, Op

SEEDS, SEED_STRIDE = 2**24, 0x9E3779
# On torch, their result may share memory with their argument.
VIEW_OPS = (Op.RESHAPE, Op.PERMUTE, Op.EVERY_NTH, Op.ROUND_TO, Op.AS_BITS, Op.FROM_BITS)

_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.DIV: operator.truediv,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.invert,
    **{
        op: getattr(operator, op.name.lower())
        for op in (Op.ADD, Op.SUB, Op.MUL, Op.POW, Op.NEG, Op.ABS, *COMPARISONS)
    },
}
_CASTS = (Op.TO_FLOAT, Op.TO_INT)
_FUNCTIONS = (Op.SQRT, Op.EXP, Op.EXPM1, Op.LOG, Op.FLOOR, Op.MAXIMUM, Op.MINIMUM)

# The host keeps counters in float64 too, which is exact far beyond any run's length.
_HOST: dict[Op, Callable[..., Any]] = {
    **_OPERATORS,
    **{op: getattr(np, op.name.lower()) for op in _FUNCTIONS},
    Op.WHERE: lambda test, a, b: np.where(test, a, b) if test.ndim else a if test else b,
    Op.TO_FLOAT: lambda x: x * 1.0,
    Op.TO_INT: lambda x: x,
    Op.SEED: lambda x: _folded(np.int64(x)).astype(np.float64),
    Op.ROUND_TO: lambda x, dtype: torch.tensor(x, device="cpu").to(dtype).double().numpy()[()],
}

_TORCH_TAKING_NUMBERS: dict[Op, Callable[..., Any]] = {
    **_OPERATORS,
    Op.NE: lambda a, b: ~(a == b),  # DTensor has `==` between tensors, but not `!=`.
    Op.IMUL: operator.mul,
    Op.IADD: operator.add,
    Op.IAND: operator.and_,
    Op.XOR: operator.xor,
}
_TORCH: dict[Op, Callable[..., Tensor]] = {
    **{op: getattr(torch, op.name.lower()) for op in (*_FUNCTIONS, Op.SIGN, Op.WHERE, Op.LERP)},
    Op.SEED: lambda x: _folded(x).to(torch.int32),
    Op.SIGN_MASK: lambda x: torch.bitwise_right_shift(x, 31),
    Op.AS_BITS: lambda x: x.view(torch.int32),
    Op.FROM_BITS: lambda x: x.view(torch.float32),
}
# A table, because Dynamo may make the count symbolic, and cannot then shift by it.
_LOW_BITS = tuple(2**count - 1 for count in range(33))
# These take the first argument, the node's attribute and the dtype of the arithmetic.
_TORCH_WITH_ATTRIBUTE: dict[Op, Callable[[Tensor, Any, torch.dtype], Tensor]] = {
    Op.ROUND_TO: lambda x, narrow, dtype: _rounded(x, narrow).to(dtype),
    # Not `>>`, which DTensor takes for an in-place op and silently skips.
    Op.SHR: lambda x, bits, _: torch.bitwise_right_shift(x, bits) & _LOW_BITS[32 - bits],
    Op.SUM: lambda x, dims, _: x.sum(dims, keepdim=dims is not None),
    Op.NORM: lambda x, dims, _: torch.linalg.vector_norm(x, dim=dims, keepdim=dims is not None),
    Op.MAX: lambda x, dims, _: x.amax(dims or (), keepdim=dims is not None),
    Op.RESHAPE: lambda x, shape, _: x.reshape(shape),
    Op.PERMUTE: lambda x, order, _: x.permute(order),
    Op.EVERY_NTH: lambda x, stride, _: x.reshape(-1)[::stride],
}
TORCH_PRIMITIVES = frozenset(
    {*_TORCH_TAKING_NUMBERS, *_TORCH, *_TORCH_WITH_ATTRIBUTE, *PRODUCTS, *_CASTS, Op.IOTA, Op.FULL}
)


def on_host(nodes: Iterable[Node], values: dict[Node, Any]) -> None:
    """Add each node's result to `values`. Unlike Python's floats, NumPy's never raise."""
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.op is Op.CONST:
                values[node] = (np.bool_ if node.kind is Kind.BOOL else np.float64)(node.attr)
            elif node.attr is None:
                values[node] = _HOST[node.op](*map(values.__getitem__, node.args))
            else:
                values[node] = _HOST[node.op](values[node.args[0]], node.attr)


def as_python(node: Node, value: Any) -> Any:
    """A host result as the Python number that torch's ops expect for this node."""
    kind = node.kind
    return float(value) if kind is Kind.FLOAT else bool(value) if kind is Kind.BOOL else int(value)


def torch_dtype(kind: Kind, dtype: torch.dtype) -> torch.dtype:
    return {Kind.BOOL: torch.bool, Kind.INT: torch.int64, Kind.BITS: torch.int32}.get(kind, dtype)


def on_torch(node: Node, args: list[Any], like: Tensor, dtype: torch.dtype) -> Any:
    """One node's result. `like` is the parameter, and `args` may hold Python numbers."""
    op = node.op
    if op is Op.CONST:
        return node.attr
    if op is Op.IOTA:
        return element_index(like.new_zeros(node.dims or ()), 0)
    if op in _TORCH_TAKING_NUMBERS:
        return _TORCH_TAKING_NUMBERS[op](*args)
    if op is Op.MATMUL or op is Op.ADDMM:
        return product(args, node.attr or dtype, dtype).to(dtype)
    if op is Op.LERP and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
        return torch.lerp(args[0], args[1], args[2])
    # torch.full fills on the device, where torch.tensor would copy from the host.
    tensors = [
        value
        if isinstance(value, Tensor)
        else torch.full((), value, dtype=torch_dtype(arg.kind, dtype), device=like.device)
        for arg, value in zip(node.args, args, strict=True)
    ]
    if op is Op.FULL:
        if node.dims is None or node.dims == like.shape:
            return torch.zeros_like(like, dtype=dtype) + tensors[0]
        return like.new_zeros(node.dims, dtype=dtype) + tensors[0]
    if op in _CASTS:
        return tensors[0].to(torch_dtype(node.kind, dtype))
    if op in _TORCH_WITH_ATTRIBUTE:
        return _TORCH_WITH_ATTRIBUTE[op](tensors[0], node.attr, dtype)
    return _TORCH[op](*tensors)


def run_on_torch(
    nodes: Iterable[Node], values: dict[Node, Any], like: Tensor, dtype: torch.dtype
) -> None:
    """Add each node's result to `values`."""
    for node in nodes:
        values[node] = on_torch(node, [values[arg] for arg in node.args], like, dtype)


def _folded(count: Any) -> Any:
    return (count + count // SEEDS * SEED_STRIDE) % SEEDS


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    narrow = x.to(dtype)
    if dtype.itemsize != 2 or not torch.compiler.is_compiling():
        return narrow
    # Inductor deletes a conversion there and back, unless the bits in between are used.
    return (narrow.view(torch.int16) | (x != x).to(torch.int16)).view(dtype)


def product(args: list[Any], dtype: torch.dtype, wide: torch.dtype) -> Tensor:
    """`matmul` or `addmm`, with operands and a result in `dtype`."""
    if len(args) == 2:
        return torch.matmul(args[0].to(dtype), args[1].to(dtype))
    x, a, b, beta, alpha = args
    if isinstance(beta, Tensor) or isinstance(alpha, Tensor) or max(a.ndim, b.ndim) > 2:
        # torch.addmm would read these back. Rounded operands multiply exactly in a wider dtype.
        x, a, b = (operand.to(dtype).to(wide) for operand in (x, a, b))
        result: Tensor = (beta * x + alpha * torch.matmul(a, b)).to(dtype)
        return result
    return torch.addmm(x.to(dtype), a.to(dtype), b.to(dtype), beta=beta, alpha=alpha)

"""Runs graph nodes directly: on float64 NumPy values, or on torch tensors."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xla_optim.graph import Kind, Node
from xla_optim.tensors import element_index

FLOAT32_EXPONENT_MASK = 0x7F800000
VIEW_OPS = ("transpose", "round_to")  # On torch, their result may share memory with their argument.

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "abs": operator.abs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}
_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "floor", "maximum", "minimum")


def _where(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b) if condition.ndim else a if condition else b


# The host keeps counters in float64 too, which is exact far beyond any run's length.
_HOST: dict[str, Callable[..., Any]] = {
    **_OPERATORS,
    **{name: getattr(np, name) for name in _FUNCTIONS},
    "where": _where,
    "sign": lambda x: (x > 0) * 1.0 - (x < 0),
    "lerp": lambda a, b, w: _where(w < 0.5, a + w * (b - a), b - (1 - w) * (b - a)),
    "float": lambda x: x * 1.0,
    "int": lambda x: x,
}

_TORCH_TAKING_NUMBERS: dict[str, Callable[..., Any]] = {
    **_OPERATORS,
    "ne": lambda a, b: ~(a == b),  # DTensor has `==` between tensors, but not `!=`.
    "imul": operator.mul,
    "xor": operator.xor,
}
_TORCH: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*_FUNCTIONS, "sign", "where", "lerp")},
    "int": lambda x: x.to(torch.int64),
    "binade": lambda x: (x.view(torch.int32) & FLOAT32_EXPONENT_MASK).view(torch.float32),
    "transpose": lambda x: x.T,
}


def on_host(nodes: Iterable[Node], values: dict[Node, Any]) -> None:
    """Add each node's result to `values`. Unlike Python's floats, NumPy's never raise."""
    with np.errstate(all="ignore"):
        for node in nodes:
            if node.op == "const":
                values[node] = (np.bool_ if node.kind is Kind.BOOL else np.float64)(node.attr)
            elif node.op == "mask":
                values[node] = (np.int64(values[node.args[0]]) & node.attr).astype(np.float64)
            else:
                values[node] = _HOST[node.op](*[values[arg] for arg in node.args])


def as_python(node: Node, value: Any) -> Any:
    """A host result as the Python number that torch's ops expect for this node."""
    return {Kind.BOOL: bool, Kind.FLOAT: float}.get(node.kind, int)(value)


def torch_dtype(kind: Kind, dtype: torch.dtype) -> torch.dtype:
    return {Kind.BOOL: torch.bool, Kind.INT: torch.int64, Kind.BITS: torch.int32}.get(kind, dtype)


def on_torch(node: Node, args: list[Any], like: Tensor, dtype: torch.dtype) -> Any:
    """One node's result. `like` is the parameter, and `args` may hold Python numbers."""
    op = node.op
    if op == "const":
        return node.attr
    if op == "iota":
        return element_index(like.new_zeros(node.dims or ()), 0)
    if op in _TORCH_TAKING_NUMBERS:
        return _TORCH_TAKING_NUMBERS[op](*args)
    if op in ("matmul", "addmm"):
        return _product(args, node.attr or dtype).to(dtype)
    if op == "lerp" and isinstance(args[0], Tensor) and isinstance(args[1], Tensor):
        return torch.lerp(args[0], args[1], args[2])
    # torch.full fills on the device, where torch.tensor would copy from the host.
    tensors = [
        value
        if isinstance(value, Tensor)
        else torch.full((), value, dtype=torch_dtype(arg.kind, dtype), device=like.device)
        for arg, value in zip(node.args, args, strict=True)
    ]
    x = tensors[0]
    if op == "float":
        return x.to(dtype)
    if op == "mask":
        return (x & node.attr).to(torch.int32)
    if op == "shr":
        # Not `>>`, which DTensor takes for an in-place op and silently skips.
        return torch.bitwise_right_shift(x, node.attr) & ((1 << (32 - node.attr)) - 1)
    if op == "full":
        if node.dims is None or node.dims == like.shape:
            return torch.zeros_like(like, dtype=dtype) + x
        return like.new_zeros(node.dims, dtype=dtype) + x
    if op == "sum":
        return x.sum(node.attr, keepdim=node.attr is not None)
    if op == "norm":
        return torch.linalg.vector_norm(x, dim=node.attr, keepdim=node.attr is not None)
    if op == "round_to":
        return x.to(node.attr).to(dtype)
    return _TORCH[op](*tensors)


def run_on_torch(
    nodes: Iterable[Node], values: dict[Node, Any], like: Tensor, dtype: torch.dtype
) -> None:
    """Add each node's result to `values`."""
    for node in nodes:
        values[node] = on_torch(node, [values[arg] for arg in node.args], like, dtype)


def _product(args: list[Any], dtype: torch.dtype) -> Tensor:
    if len(args) == 2:
        return torch.mm(args[0].to(dtype), args[1].to(dtype))
    x, a, b, beta, alpha = args
    if isinstance(beta, Tensor) or isinstance(alpha, Tensor):
        # torch.addmm would read these back. Rounded operands multiply exactly in a wider dtype.
        x, a, b = (operand.to(dtype).to(operand.dtype) for operand in (x, a, b))
        result: Tensor = (beta * x + alpha * torch.mm(a, b)).to(dtype)
        return result
    return torch.addmm(x.to(dtype), a.to(dtype), b.to(dtype), beta=beta, alpha=alpha)

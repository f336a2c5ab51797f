"""Runs the core of a rule with matrix products on a stack of parameters, with one op for all."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xla_optim.ir import interpreter
from xla_optim.ir.graph import Node
from xla_optim.ir.matrices import VIEWS, Core, FromCore, narrow_dtype
from xla_optim.ir.primitives import PRODUCTS, REDUCTIONS, Op

# The elements of the whole matrices that one device iterates on at once, unless one has more.
STACK_ELEMENTS = 2**24


def results_of(source: FromCore, args: Sequence[Any], dtype: torch.dtype) -> list[Sequence[Tensor]]:
    """For each of the core's results, every member's. An argument is a list, or one number."""
    core, _, exchange = source
    stacks = [_stacked(x, narrow_dtype(node)) for node, x in zip(core.taken, args, strict=False)]
    numbers = [torch.stack(x) if isinstance(x, list) else x for x in args[len(stacks) :]]
    if exchange is None:
        given = run(core, stacks, numbers, dtype)
    else:
        given = exchange.run_on_whole_matrices(core, stacks, numbers, dtype)
    # They are copied, because the ops that follow may overwrite them.
    contiguous = torch.contiguous_format
    wide = (
        x.to(dtype if x.is_floating_point() else x.dtype, memory_format=contiguous, copy=True)
        for x in given
    )
    return [x.unbind() for x in wide]


def _stacked(tensors: list[Tensor], dtype: torch.dtype | None) -> Tensor:
    return torch.stack(tensors).to(dtype or tensors[0].dtype)


def run(
    core: Core, stacks: Sequence[Tensor], numbers: Sequence[Any], dtype: torch.dtype, cut: int = 1
) -> list[Tensor]:
    """Each tensor has one more axis than its node, and a first axis that is `cut` times shorter.

    A value that has been rounded stays in its narrow dtype until arithmetic needs it.
    """
    values: dict[Node, Any] = dict(
        zip((*core.taken, *core.numbers), (*stacks, *numbers), strict=True)
    )
    last_reader = {arg: node for node in core.nodes for arg in node.args if arg not in core.given}
    for node in core.nodes:
        values[node] = _apply(node, [values[x] for x in node.args], dtype, cut)
        for arg in {x for x in node.args if last_reader.get(x) is node}:
            del values[arg]
    return [values[node].to(narrow_dtype(node) or values[node].dtype) for node in core.given]


def _apply(node: Node, args: list[Any], dtype: torch.dtype, cut: int) -> Tensor:
    dims: tuple[int, ...] = node.dims or ()
    x: Tensor = args[0]
    if node.op is Op.PERMUTE:
        return x.permute(0, *(axis + 1 for axis in node.attr))
    if node.op in VIEWS:
        return x.reshape(len(x), *(size // cut for size in dims[:1]), *dims[1:])
    if node.op is Op.EVERY_NTH:
        return x.flatten(1)[:, :: node.attr]
    if node.op in REDUCTIONS:
        terms = x.reshape(len(x), math.prod(x.shape[1:])) if node.attr is None else x
        axes = tuple(axis + 1 for axis in node.attr or (0,))
        shifted = Node(node.op, node.args, node.kind, node.level, dims, axes)
        reduced: Tensor = interpreter.on_torch(shifted, [terms.to(dtype)], x, dtype)
        return reduced.view(len(x)) if node.attr is None else reduced
    args = [_with_rank(arg, len(dims)) for arg in args]
    like = next(arg for arg in args if isinstance(arg, Tensor))
    if node.op in PRODUCTS:
        return _product(args, node.attr or dtype, dtype)
    if node.op is Op.ROUND_TO:
        return like.to(node.attr)
    wide = [x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args]
    return interpreter.on_torch(node, wide, like, dtype)  # type: ignore[no-any-return]


def _with_rank(value: Any, rank: int) -> Any:
    """Broadcasting aligns axes from the right, but the stack's must stay the first."""
    if isinstance(value, Tensor) and 0 < value.ndim <= rank:
        return value[(slice(None), *[None] * (rank + 1 - value.ndim))]
    return value


def _product(args: list[Any], narrow: torch.dtype, wide: torch.dtype) -> Tensor:
    if len(args) == 2 or any(isinstance(factor, Tensor) for factor in args[3:]):
        return interpreter.product(args, narrow, wide)
    x, a, b, beta, alpha = args
    if not isinstance(x, Tensor) or not x.shape[:-2] == a.shape[:-2] == b.shape[:-2]:
        return interpreter.product(args, narrow, wide)
    flat = (operand.to(narrow).flatten(0, -3) for operand in (x, a, b))
    return torch.unflatten(torch.baddbmm(*flat, beta=beta, alpha=alpha), 0, a.shape[:-2])

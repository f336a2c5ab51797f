"""Ops that compute nothing, and tell XLA how to lay a program out: shardings and barriers."""

import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from xla_optim.compat import xla_graphs, xla_runtime

_SHARDING = "torch_xla.distributed.spmd.xla_sharding"


def sharding_module() -> Any:
    return sys.modules.get(_SHARDING)


def sharding_op(mesh: Any, partition_spec: Any) -> Any:
    def mark_sharding(tensor: Tensor) -> Tensor:
        if xla_graphs.is_in_isolation() and not xla_runtime.is_pending([tensor]):
            raise RuntimeError("mark_sharding was given a mere copy of an input")
        sharding_module().mark_sharding(tensor, mesh, partition_spec)
        return tensor

    return mark_sharding


_SHARDING_OP = sharding_op(None, None).__code__


def is_sharding_op(target: object) -> bool:
    return getattr(target, "__code__", None) is _SHARDING_OP


def is_barrier_hook(code: CodeType) -> bool:
    """Whether it is the backward hook that FSDPv2 puts on each module."""
    module = sharding_module()
    return bool(module) and code in module.apply_backward_optimization_barrier.__code__.co_consts


def tie_gradients(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The same values, whose gradients all pass one optimization barrier."""
    return _Tied.apply(*tensors)  # type: ignore[no-any-return, no-untyped-call]


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        copies = tuple(None if grad is None else grad.clone() for grad in grads)
        xla_runtime.put_behind_barrier([copy for copy in copies if copy is not None])
        return copies


def scope(name: str) -> Any:
    """While this object lives, the ops that the thread traces have the name in their scope."""
    return xla_runtime.bindings().profiler.scope_pusher(name)


def notes_source_lines() -> bool:
    return bool(xla_runtime.bindings()._get_ir_debug())

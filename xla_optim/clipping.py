"""`clip_grad_norm_`, and faster forms of torch's clipping functions, which take the original."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from xla_optim.backends.xla import clipping
from xla_optim.backends.xla.clipping import Task
from xla_optim.compat import dtensors, xla_runtime
from xla_optim.compat.tensors import is_xla, storage_id
from xla_optim.step.sharded import gradients as sharded

_torchs_clip = clip_grad.clip_grad_norm_
_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_grad_of, _dtype_of, _device_of = map(operator.attrgetter, ("grad", "dtype", "device"))


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, traced as one node for gradients on an XLA device.

    It scales the gradients in place so that their total norm is at most `max_norm`, and returns
    that norm as it was before. DTensors take one collective for each mesh. Other gradients go to
    torch's own function.
    """
    return clip(_torchs_clip, parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def clip(
    original: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    params = _listed(parameters)
    grads = _grads(params)
    if sharded.can_measure(grads, float(norm_type)):
        norm = sharded.total_norm(grads, float(norm_type))
        if not error_if_nonfinite or dtensors.local(norm).isfinite():
            sharded.scale_to(grads, float(max_norm), norm)
            return norm
    if foreach or not _can_trace(grads):
        return original(params or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    limit, order = float(max_norm), float(norm_type)
    if error_if_nonfinite and not math.isfinite(clipping.run(Task(order, None), grads).item()):
        return original(params, max_norm, norm_type, error_if_nonfinite, foreach)  # It raises.
    if not original.__module__.startswith("torch_xla"):
        return clipping.run(Task(order, "spread"), grads, limit)
    # torch_xla puts its own version in torch's place, in which a norm of NaN changes nothing.
    return clipping.run(Task(order, None if limit == math.inf else "keep"), grads, limit)


def total_norm(
    original: Callable[..., Tensor],
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    listed = _listed(tensors)
    if not error_if_nonfinite and sharded.can_measure(listed, float(norm_type)):
        return sharded.total_norm(listed, float(norm_type))
    if foreach or error_if_nonfinite or not _can_trace(listed):
        return original(listed, norm_type, error_if_nonfinite, foreach)
    return clipping.run(Task(float(norm_type), None), listed)


def clip_with_norm(
    original: Callable[..., None],
    parameters: Any,
    max_norm: float,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    params = _listed(parameters)
    grads = _grads(params)
    if sharded.can_measure(grads, 2) and dtensors.is_whole(total_norm):
        return sharded.scale_to(grads, float(max_norm), total_norm)
    if foreach or not (grads and _can_trace([*grads, total_norm]) and total_norm.ndim == 0):
        return original(params, max_norm, total_norm, foreach)
    clipping.run(Task(None, "spread"), grads, float(max_norm), total_norm)
    return None


def _listed(tensors: Any) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _grads(params: list[Tensor]) -> list[Tensor]:
    return [grad for grad in map(_grad_of, params) if grad is not None]


def _can_trace(tensors: list[Tensor]) -> bool:
    """Tensors that share memory would be scaled twice by torch, so they are left to it."""
    return (
        not torch.compiler.is_compiling()
        and set(map(type, tensors)) == {Tensor}
        and is_xla(tensors[0])
        and len(set(map(_device_of, tensors))) == 1
        and set(map(_dtype_of, tensors)) <= _DTYPES
        and len(set(map(storage_id, tensors))) == len(tensors)
        and all(map(Tensor.numel, tensors))
        and xla_runtime.is_functional(tensors[0])
        and not (xla_runtime.narrows_float32() or xla_runtime.is_eager())
    )

"""Questions about torch's own functions and the ATen ops behind them."""

import functools
import inspect
from typing import Any

import torch
from torch.nn.modules import utils as sizes

_private: Any = torch._C
_NAMESPACES = (
    *(_private._VariableFunctions, _private.TensorBase),
    *(_private._nn, _private._linalg, _private._fft, _private._special),
)
_TENSOR_TYPES = (_private.TensorType.get(), _private.ListType.ofTensors())

PYBIND_CLASS = type(_private.DispatchKeySet)
note_usage = _private._log_api_usage_once  # Every module's constructor calls it.
# What torch's modules and common libraries ask, and whose answers cannot change during a compile.
PRIVATE_QUESTIONS = (
    *(torch._jit_internal.is_scripting, torch.jit._trace.is_tracing),
    *(torch._assert, _private._get_tracing_state, sizes._single, sizes._pair, sizes._triple),
    *(torch.fx._symbolic_trace.is_fx_tracing, torch._utils.is_compiling, note_usage),
    *([torch.compiler.is_exporting] if hasattr(torch.compiler, "is_exporting") else []),
)


def name_of(function: Any) -> str | None:
    """The name of an ATen op, or of one of torch's own bindings. None for anything else."""
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        namespace, name, *_ = str(function).split(".")
        return name if namespace == "aten" else None
    name = getattr(function, "__name__", "")
    is_bound = any(getattr(x, name, None) == function for x in _NAMESPACES)
    return name if is_bound and inspect.isroutine(function) else None


def draws_random_numbers(name: str) -> bool:
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in _overloads(name))


def _overloads(name: str) -> list[Any]:
    op: Any = getattr(torch.ops.aten, name, None)
    is_op = isinstance(op, torch._ops.OpOverloadPacket)
    return [getattr(op, each) for each in op.overloads()] if is_op else []


@functools.cache
def computes_values(name: str) -> bool:
    """Whether an ATen op of this name gives tensors, and changes at most the values of its own."""
    overloads = _overloads(name)
    if any(torch.Tag.inplace_view in each.tags for each in overloads):
        return False
    if name.endswith("_") and not name.endswith("__") and not computes_values(name[:-1]):
        return False
    results = (each._schema.returns for each in overloads)
    return any(each and all(x.type in _TENSOR_TYPES for x in each) for each in results)

"""`xla_optim.capture`, for modules and for functions."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from xla_optim.capturing import checkpointing, entry_frames, launching
from xla_optim.capturing.frames import compiler
from xla_optim.compat import modules, xla_graphs, xla_runtime
from xla_optim.compat.dynamo import frames as dynamo
from xla_optim.compat.tensors import is_xla

_Target = TypeVar("_Target", bound=Callable[..., Any])


def capture(function: _Target, *, strict: bool = False) -> _Target:
    """Traces forward and backward on XLA once, and from then on adds one lazy node for each.

    A module is captured in place and returned, and the loop around it stays as it is. A function
    is wrapped, and each call launches what it has traced. Either does what it did before.

    What cannot be recorded is traced as usual, with one warning that names the line. With
    `strict=True` it raises a RuntimeError instead. Off XLA, capture changes nothing.
    """
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, not {strict!r}")
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"capture takes an nn.Module or a function, not {function!r}")
    if not isinstance(function, nn.Module):
        return cast(_Target, _capture_function(function, strict))
    is_captured = isinstance(modules.redirection_of(function), CapturedCall)
    if modules.is_compiled(function) and not is_captured:
        raise ValueError(
            f"This {type(function).__name__} is under torch.compile. Use either that or capture."
        )
    modules.redirect_calls(function, CapturedCall(function, strict))
    return function


class CapturedCall:
    """Stands in for one module's call. It does not keep the module alive."""

    def __init__(self, module: nn.Module, strict: bool) -> None:
        self._module = weakref.ref(module)
        self._compiled = compiler(strict=strict).compile_while_it_pays(
            entry_frames.caller_for(type(module))
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        if not torch.compiler.is_compiling() and can_capture() and _uses_xla(module, args, kwargs):
            return self._compiled(module, *args, **kwargs)
        return getattr(module, modules.UNCOMPILED_CALL)(*args, **kwargs)

    def __reduce__(self) -> Any:
        """Copies and pickles are not captured, even of a module with its own `__getstate__`."""
        return type(None), ()


def can_capture() -> bool:
    return _is_tracing_lazily() and _can_record()


def _uses_xla(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    tensors = itertools.chain(args, kwargs.values(), module.parameters(), module.buffers())
    return any(isinstance(x, Tensor) and is_xla(x) for x in tensors) or bool(_devices(args, kwargs))


def _devices(*trees: Any) -> list[torch.device]:
    return [x.device for x in tree_leaves(trees) if isinstance(x, Tensor) and is_xla(x)]


def _is_tracing_lazily() -> bool:
    is_lazy = xla_graphs.is_started() and not xla_runtime.is_eager()
    return is_lazy and not dynamo.is_other_tracer_running()


@functools.cache
def _can_record() -> bool:
    """Prepares torch_xla. Without functionalization, nothing tells which tensors share memory."""
    checkpointing.capture_checkpointed_blocks()
    probe = xla_runtime.upload(torch.zeros(1, device="cpu"), xla_runtime.default_device())
    if not (found := xla_runtime.is_functional(probe)):
        warnings.warn(
            "xla_optim.capture traces everything as usual, because it needs functionalization. "
            "Unset XLA_DISABLE_FUNCTIONALIZATION.",
            RuntimeWarning,
            stacklevel=1,
        )
    return found


def _capture_function(function: Callable[..., Any], strict: bool) -> Callable[..., Any]:
    compiled = compiler(strict=strict).compile_while_it_pays(function)

    @functools.wraps(function)
    def captured(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _is_tracing_lazily():
            return function(*args, **kwargs)
        run = compiled if _can_record() else function
        with launching.launched() as call:
            result = run(*args, **kwargs)
            call.device = next(iter(_devices(args, kwargs, result)), xla_runtime.default_device())
        return result

    return captured

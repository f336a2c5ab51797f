"""The frames that Dynamo starts from, for a module and for a checkpointed block."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from xla_optim.compat import modules

_callers: weakref.WeakKeyDictionary[type, Callable[..., Any]] = weakref.WeakKeyDictionary()


def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, modules.UNCOMPILED_CALL)(*args, **kwargs)


def call_block(first: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The block's module comes first, because variants are counted by a frame's first argument."""
    return function(first, *args, **kwargs)


def call_checkpoint(
    first: Any,
    function: Callable[..., Any],
    leading: tuple[Any, ...],
    keywords: dict[str, Any],
    checkpoint: Callable[..., Any],
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> Any:
    return checkpoint(functools.partial(function, first, *leading, **keywords), *args, **options)


def call_object(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return block(*args, **kwargs)


def caller_for(kind: type) -> Callable[..., Any]:
    """Dynamo keeps compiled code on the code object, so each class gets a copy of its own."""
    if kind not in _callers:
        code = _call_module.__code__.replace(co_name=f"call_{kind.__name__}_{id(kind)}")
        _callers[kind] = types.FunctionType(code, globals())
    return _callers[kind]

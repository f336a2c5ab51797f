"""Captures the models that a script trains, for `xla-optim run --capture`."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from xla_optim.capturing.entry import CapturedCall
from xla_optim.compat import modules
from xla_optim.compat.dynamo import frames as dynamo
from xla_optim.compat.tensors import is_xla


class _Depth(threading.local):
    is_inside_a_module = False


class _OutermostCalls:
    """Redirects the call of any module that no other module is calling.

    Only training calls are captured. Generation has new shapes on every call, and recording each
    would take longer than tracing it.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say, self._depth = say, _Depth()
        # By id, since a module may define equality. None for one that the script compiles.
        self._calls: dict[int, CapturedCall | None] = {}

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if torch.compiler.is_compiling() or module is None or self._depth.is_inside_a_module:
            return None
        return None if dynamo.is_running() else functools.partial(self._call, module)

    def _call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = self._captured(module) if torch.is_grad_enabled() else None
        try:
            self._depth.is_inside_a_module = True
            return (call or getattr(module, modules.UNCOMPILED_CALL))(*args, **kwargs)
        finally:
            self._depth.is_inside_a_module = False

    def _captured(self, module: nn.Module) -> CapturedCall | None:
        key = id(module)
        if key not in self._calls:
            if not any(param.requires_grad and is_xla(param) for param in module.parameters()):
                return None
            name = type(modules.without_compile_wrapper(module)).__name__
            if any(map(modules.is_compiled, module.modules())):
                self._say(f"leaving {name} to the script, which compiles or captures it")
                self._calls[key] = None
            else:
                self._say(f"capturing {name}")
                self._calls[key] = CapturedCall(module, strict=False)
            weakref.finalize(module, self._calls.pop, key, None)
        return self._calls[key]


@functools.cache
def capture_trained_models(say: Callable[[str], None]) -> None:
    dynamo.never_compile(_OutermostCalls.__get__)
    modules.redirect_all_calls(_OutermostCalls(say))

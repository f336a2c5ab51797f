"""Captures the second forward pass of torch_xla's gradient checkpointing.

The first pass runs inside the captured call. The second runs during backward, outside it.
"""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from xla_optim.capturing import calls
from xla_optim.capturing.frames import compiler


class _Capturing(threading.local):
    strict: bool | None = None  # None outside a captured call.


_capturing = _Capturing()


@contextlib.contextmanager
def capturing_with(strict: bool) -> Iterator[None]:
    _hook_checkpoints()
    outer = _capturing.strict
    try:
        _capturing.strict = strict
        yield
    finally:
        _capturing.strict = outer


@functools.cache
def _hook_checkpoints() -> None:
    from torch_xla.utils.checkpoint import CheckpointFunction

    forward = CheckpointFunction.forward

    def checkpointed_forward(ctx: Any, function: Any, *args: Any) -> Any:
        if _capturing.strict is not None:
            function = _captured(function, _capturing.strict)
        return forward(ctx, function, *args)

    CheckpointFunction.forward = staticmethod(checkpointed_forward)


def _captured(function: Callable[..., Any], strict: bool) -> Callable[..., Any]:
    compiled = _compiled_call(strict)

    def run(*args: Any) -> Any:
        with capturing_with(strict):
            target: Any = function
            keywords = {}
            # These are made anew for each call, and Dynamo would compile again for each of them.
            if type(target) is functools.partial:
                target, args, keywords = target.func, (*target.args, *args), target.keywords
            if isinstance(target, types.MethodType):
                parts = (target.__self__, target.__func__)
            else:
                parts = (target, calls.call_object)
            return compiler(strict=strict).call(compiled, *parts, *args, **keywords)

    if inspect.ismethod(function):
        # torch_xla puts the weights of a method's module behind its optimization barrier.
        return types.MethodType(lambda _, *args: run(*args), function.__self__)
    return run


@functools.cache
def _compiled_call(strict: bool) -> Callable[..., Any]:
    return compiler(strict=strict).compile(calls.call_block)

"""Captures the second forward pass of torch_xla's gradient checkpointing.

The first pass runs inside the captured call. The second runs during backward, outside it.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from xla_optim.capturing import entry_frames, frames


@functools.cache
def capture_checkpointed_blocks() -> None:
    """From now on, a block that is checkpointed inside a captured call is captured too."""
    from torch_xla.utils.checkpoint import CheckpointFunction

    forward = CheckpointFunction.forward

    def checkpointed_forward(ctx: Any, block: Any, *args: Any) -> Any:
        compiler = frames.running.compiler
        return forward(ctx, _captured(block, compiler) if compiler else block, *args)

    CheckpointFunction.forward = staticmethod(checkpointed_forward)


def _captured(block: Callable[..., Any], compiler: frames.Compiler) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        target: Any = block
        call, keywords = _compiled_call(compiler), {}
        # Partials and bound methods are made anew for each call, so Dynamo is given their parts.
        if type(target) is functools.partial:
            target, args, keywords = target.func, (*target.args, *args), target.keywords
        if inspect.ismethod(target):
            return call(target.__self__, target.__func__, *args, **keywords)
        return call(target, entry_frames.call_object, *args, **keywords)

    if inspect.ismethod(block):
        # torch_xla puts the weights of a method's module behind its optimization barrier.
        return types.MethodType(lambda _, *args: run(*args), block.__self__)
    return run


@functools.cache
def _compiled_call(compiler: frames.Compiler) -> Callable[..., Any]:
    return compiler.compile(entry_frames.call_block)

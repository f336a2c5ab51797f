"""Captures checkpointed blocks that Dynamo has not reached from the code around them."""

import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from xla_optim import patches
from xla_optim.capturing import entry_frames, frames
from xla_optim.compat import recomputation


class _Routing(threading.local):
    has_tried_whole = False


_routing = _Routing()
# For a block outside any captured call. `run --capture` has one.
default_compiler: Callable[[], frames.Compiler | None] = lambda: None  # noqa: E731


@functools.cache
def capture_checkpointed_blocks() -> None:
    """From now on, a block that is checkpointed inside a captured call is captured too."""
    from torch_xla.utils.checkpoint import CheckpointFunction

    forward = CheckpointFunction.forward

    def checkpointed_forward(ctx: Any, block: Any, *args: Any) -> Any:
        compiler = frames.running.compiler
        return forward(ctx, _captured(block, compiler) if compiler else block, *args)

    replacement = staticmethod(checkpointed_forward)
    patches.apply(patches.Patch.XLA_CHECKPOINT, CheckpointFunction, "forward", replacement)
    recomputation.route = route


def route(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For torch's checkpoint. If Dynamo refuses the whole call, that call comes back here."""
    compiler = frames.running.compiler or default_compiler()
    if compiler is None or not torch.is_grad_enabled():
        return recomputation.behind_barriers(block, *args, **kwargs)
    if _routing.has_tried_whole:
        is_reentrant = kwargs.get("use_reentrant") in (None, True)
        block = _captured(block, compiler) if is_reentrant else block
        return recomputation.behind_barriers(block, *args, **kwargs)
    try:
        _routing.has_tried_whole = True
        call = _compiled(compiler, entry_frames.call_checkpoint)
        return call(*_Parts.of(block), recomputation.checkpoint, args, kwargs)
    finally:
        _routing.has_tried_whole = False


class _Parts(NamedTuple):
    """Partials and bound methods are made anew for each call, so Dynamo is given their parts."""

    first: Any
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    @classmethod
    def of(cls, block: Any) -> "_Parts":
        is_partial = type(block) is functools.partial
        target, args, keywords = (
            (block.func, block.args, block.keywords) if is_partial else (block, (), {})
        )
        if inspect.ismethod(target):
            return cls(target.__self__, target.__func__, args, keywords)
        return cls(target, entry_frames.call_object, args, keywords)


def _captured(block: Callable[..., Any], compiler: frames.Compiler) -> Callable[..., Any]:
    """Captures each of the block's two passes on its own. The second runs during backward."""

    def run(*args: Any) -> Any:
        first, function, leading, keywords = _Parts.of(block)
        call = _compiled(compiler, entry_frames.call_block)
        return call(first, function, *leading, *args, **keywords)

    if inspect.ismethod(block):
        # torch_xla puts the weights of a method's module behind its optimization barrier.
        return types.MethodType(lambda _, *args: run(*args), block.__self__)
    return run


@functools.cache
def _compiled(compiler: frames.Compiler, entry: Callable[..., Any]) -> Callable[..., Any]:
    return compiler.compile(entry)

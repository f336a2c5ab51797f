"""Runs an optimizer's step hooks, as torch does, for less.

torch's wrapper opens a profiler range even when no profiler is running, which costs nearly a
tenth of our whole step.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

_torch_optimizer = importlib.import_module("torch.optim.optimizer")


def with_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    profiled = torch.optim.Optimizer.profile_hook_step(step)
    everywhere_before = _torch_optimizer._global_optimizer_pre_hooks
    everywhere_after = _torch_optimizer._global_optimizer_post_hooks

    @functools.wraps(step)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return profiled(*args, **kwargs)
        run = profiled if torch._C._autograd._profiler_enabled() else unprofiled
        return run(*args, **kwargs)

    def unprofiled(*args: Any, **kwargs: Any) -> Any:
        optimizer = args[0]
        for hook in [*everywhere_before.values(), *optimizer._optimizer_step_pre_hooks.values()]:
            replacement = hook(optimizer, args, kwargs)
            if replacement is not None:
                if not isinstance(replacement, tuple) or len(replacement) != 2:
                    raise RuntimeError(
                        f"A step pre-hook must return None or (args, kwargs), not {replacement!r}"
                    )
                args, kwargs = replacement
        result = step(*args, **kwargs)
        for hook in [*optimizer._optimizer_step_post_hooks.values(), *everywhere_after.values()]:
            hook(optimizer, args, kwargs)
        return result

    return hooked

"""Runs an optimizer's step hooks, as torch does, but faster.

torch's wrapper opens a profiler range even when no profiler is running, which costs nearly a
tenth of our whole step.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]

_torch_optimizer = importlib.import_module("torch.optim.optimizer")
# `torch.compiler.disable` would import Dynamo at once. This waits until the first call.
outside_dynamo = _disable_dynamo


def are_supported(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that has skipped torch's constructor."""
    return hasattr(optimizer, "_optimizer_step_pre_hooks")


def wrap_closure(args: Any, kwargs: Any, wrap: Callable[[Any], Any]) -> StepArguments | None:
    """For a pre-hook to return: the arguments of `step()` with its closure, if any, wrapped."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None


def share(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    target._optimizer_step_pre_hooks = source._optimizer_step_pre_hooks
    target._optimizer_step_post_hooks = source._optimizer_step_post_hooks


def mark_stepped(optimizer: Any) -> None:
    """Keeps the optimizer's scheduler from warning that a step is missing."""
    optimizer._opt_called = True


def install_on(kind: type[torch.optim.Optimizer]) -> None:
    """Wraps the class's `step` in torch's runner of hooks, as its constructor does."""
    object.__new__(kind)._patch_step_function()


def run_own(optimizer: torch.optim.Optimizer, *, before: bool) -> None:
    """Runs the hooks of a member of a combined optimizer, whose own `step` is not called."""
    hooks = optimizer._optimizer_step_pre_hooks if before else optimizer._optimizer_step_post_hooks
    for hook in list(hooks.values()):
        hook(optimizer, (optimizer,), {})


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

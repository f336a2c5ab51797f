"""How `nn.Module.__call__` can be redirected for one module, as `Module.compile` does."""

from collections.abc import Callable
from typing import Any

from torch import nn

# The method that runs a module's hooks and its `forward`.
UNCOMPILED_CALL = "_call_impl"


def redirect_calls(module: nn.Module, target: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = target


def redirect_all_calls(descriptor: Any) -> None:
    """For each module without a redirection of its own, the descriptor gives one, or None."""
    nn.Module._compiled_call_impl = descriptor


def is_compiled(module: nn.Module) -> bool:
    """Whether it, or its `forward`, is under `torch.compile` or has a redirection."""
    has_compiled_forward = hasattr(module.forward, "_torchdynamo_orig_callable")
    return has_compiled_forward or "_orig_mod" in module._modules or bool(redirection_of(module))


def redirection_of(module: nn.Module) -> Any:
    return vars(module).get("_compiled_call_impl")

"""The private parts of `nn.Module`, above all how its call is redirected by `Module.compile`."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from xla_optim import patches

# The method that runs a module's hooks and its `forward`.
UNCOMPILED_CALL = "_call_impl"
CALL = nn.Module.__call__.__code__
# The dictionaries of the forward and backward hooks that apply to every module.
GLOBAL_HOOKS = [
    hooks
    for name, hooks in vars(nn.modules.module).items()
    if re.match("_global_(for|back)ward", name) and isinstance(hooks, dict)
]


def is_initialized(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def redirect_calls(module: nn.Module, target: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = target


def redirect_all_calls(descriptor: Any) -> None:
    """For each module without a redirection of its own, the descriptor gives one, or None."""
    patches.apply(patches.Patch.MODULE_CALLS, nn.Module, "_compiled_call_impl", descriptor)


def is_compiled(module: nn.Module) -> bool:
    """Whether it, or its `forward`, is under `torch.compile` or has a redirection."""
    has_compiled_forward = hasattr(module.forward, "_torchdynamo_orig_callable")
    return has_compiled_forward or "_orig_mod" in module._modules or bool(redirection_of(module))


def redirection_of(module: nn.Module) -> Any:
    return vars(module).get("_compiled_call_impl")

"""How `nn.Module.__call__` can be redirected for one module, as `Module.compile` does."""

from collections.abc import Callable
from typing import Any

from torch import nn

# The method that runs a module's hooks and its `forward`.
UNCOMPILED_CALL = "_call_impl"


def redirect_calls(module: nn.Module, target: Callable[..., Any] | None) -> None:
    vars(module)["_compiled_call_impl"] = target


def redirection_of(module: nn.Module) -> Any:
    return vars(module).get("_compiled_call_impl")

"""Makes `torch.utils.checkpoint`, and its helpers for the generator's state, work on XLA."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils._pytree import tree_leaves

from xla_optim import patches
from xla_optim.compat import recomputation, xla_device_module
from xla_optim.compat.tensors import is_xla


class _XlaDevices(list[int]):
    """Scripts hand these indices on to functions that would take them for CUDA's."""


@functools.cache
def swap() -> None:
    module = torch.utils.checkpoint
    replacements = {
        "checkpoint": recomputation.checkpoint,
        "get_device_states": _marking(module.get_device_states),
        "set_device_states": _reading_marks(module.set_device_states),
        "fork_rng": _reading_marks(torch.random.fork_rng),
    }
    # In a notebook, libraries may have imported the functions by name already.
    for owner in list(filter(inspect.ismodule, sys.modules.values())):
        for name, replacement in replacements.items():
            if vars(owner).get(name) is vars(replacement)["__wrapped__"]:
                patches.apply(patches.Patch.TORCH_CHECKPOINT, owner, name, replacement)


def _marking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def get_device_states(*args: Any) -> Any:
        if not any(isinstance(x, torch.Tensor) and is_xla(x) for x in tree_leaves(args)):
            return original(*args)
        xla_device_module.install()
        devices, states = original(*args)
        return _XlaDevices(devices[:1]), states[:1]

    return get_device_states


def _reading_marks(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def with_device_type(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get("devices"), _XlaDevices):
            kwargs["device_type"] = "xla"
        return original(*args, **kwargs)

    return with_device_type

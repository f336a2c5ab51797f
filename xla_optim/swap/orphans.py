"""Finds parameters that get gradients but belong to no optimizer, and so never train."""

import gc
import warnings

import torch
from torch import nn

from xla_optim.compat.modules import is_initialized

_NAMED = 5


def warn_of_orphans() -> None:
    """Looks through all of the process's objects, so call it rarely."""
    if not _orphan_names():
        return
    gc.collect()  # A model that was dropped may still lie in a cycle.
    if names := _orphan_names():
        more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
        warnings.warn(
            f"xla_optim: {', '.join(names[:_NAMED])}{more} got gradients, but no optimizer updates "
            "them. Moving a model to XLA unties shared weights: tie them again before you build "
            "the optimizer. If they should not train, set requires_grad=False.",
            RuntimeWarning,
            stacklevel=2,
        )


def _orphan_names() -> list[str]:
    kinds = (nn.Module, torch.optim.Optimizer)
    objects = [x for x in gc.get_objects() if issubclass(type(x), kinds)]
    optimizers = [x for x in objects if isinstance(x, torch.optim.Optimizer)]
    groups = [group for x in optimizers for group in getattr(x, "param_groups", ())]
    seen = {id(param) for group in groups for param in group["params"]}
    modules = [x for x in objects if isinstance(x, nn.Module) and is_initialized(x)]
    inner = {id(child) for module in modules for child in module.children()}
    names = []
    for model in (module for module in modules if id(module) not in inner):
        for name, param in nn.Module.named_parameters(model):
            if param.is_leaf and param.grad is not None and id(param) not in seen:
                seen.add(id(param))
                names.append(f"{type(model).__name__}.{name}")
    return sorted(names)

"""Turns a torch.optim instance into ours."""

import inspect
from collections.abc import Callable

import torch
from torch.utils._pytree import tree_map_only

from xla_optim import optimizers
from xla_optim.compat import step_hooks
from xla_optim.compat.tensors import is_xla
from xla_optim.optimizer import Optimizer
from xla_optim.step.family import Family

_OTHER_LIBRARIES = {
    "transformers.optimization.Adafactor": "TransformersAdafactor",
    "torch_xla.amp.syncfree.adam.Adam": "Adam",
    "torch_xla.amp.syncfree.adamw.AdamW": "AdamW",
    "torch_xla.amp.syncfree.sgd.SGD": "SGD",
    "schedulefree.adamw_schedulefree.AdamWScheduleFree": "AdamWScheduleFree",
    "prodigyopt.prodigy.Prodigy": "Prodigy",
}
_NOT_OFFERED = {
    "LBFGS": "its line search and stopping tests read values back and loop on them",
    "SparseAdam": "it needs sparse gradients, which XLA does not have",
}


def equivalent(kind: type) -> Callable[..., Optimizer] | None:
    """Our class that computes the same as `kind`, which a subclass or a namesake may not."""
    if getattr(torch.optim, kind.__name__, None) is kind:
        return optimizers.BY_NAME.get(kind.__name__)
    return optimizers.BY_NAME.get(
        _OTHER_LIBRARIES.get(f"{kind.__module__}.{kind.__qualname__}", "")
    )


def convert(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Our equivalent of `optimizer`. The two share their groups, their state and their step hooks,
    so a scheduler that was built on the original keeps acting.
    """
    kind: type = vars(type(optimizer)).get("_xla_optim_mirrors") or type(optimizer)
    if isinstance(optimizer, Optimizer) and kind is type(optimizer):
        return optimizer
    ours = equivalent(kind)
    if ours is None and getattr(torch.optim, kind.__name__, None) is kind:
        reason = _NOT_OFFERED.get(kind.__name__, "xla_optim has no equivalent")
        raise TypeError(f"Cannot convert {kind.__name__}: {reason}")
    if ours is None:
        raise TypeError(
            f"Cannot convert {kind.__module__}.{kind.__qualname__}: only torch.optim's own "
            "classes, torch_xla's syncfree ones, transformers' Adafactor, schedulefree's "
            "AdamWScheduleFree and prodigyopt's Prodigy are known. "
            "A subclass or another optimizer may compute something else."
        )
    if isinstance(optimizer, Optimizer):
        optimizer._xla_optim_disclose()
    accepted = inspect.signature(ours).parameters
    defaults = {key: value for key, value in optimizer.defaults.items() if key in accepted}
    converted: Optimizer = ours([dict(group) for group in optimizer.param_groups], **defaults)
    converted.load_state_dict(tree_map_only(torch.Tensor, _copy, optimizer.state_dict()))
    for group, original in zip(converted.param_groups, optimizer.param_groups, strict=True):
        original.update({key: x for key, x in group.items() if key not in original})
    converted.param_groups = optimizer.param_groups
    step_hooks.share(optimizer, converted)
    Family([converted, optimizer])
    return converted


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_xla(tensor) else tensor.detach().clone()  # On XLA, loading copies.

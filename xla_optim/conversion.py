"""Turns another library's optimizer into ours."""

import functools
import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from xla_optim import optimizers, options
from xla_optim.compat import step_hooks
from xla_optim.compat.tensors import is_xla
from xla_optim.libraries import table
from xla_optim.libraries.habits import Habits
from xla_optim.optimizer import Optimizer
from xla_optim.step.family import Family


def convert(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Our equivalent of `optimizer`. The two share their groups, their state and their step hooks,
    so a scheduler that was built on the original keeps acting.
    """
    match = prepare(optimizer)
    if match is None:
        assert isinstance(optimizer, Optimizer)
        return optimizer
    ours = optimizers.BY_NAME[match.ours]
    accepted = inspect.signature(ours).parameters
    given = optimizer.defaults | dict(match.habits.options if match.habits else {})
    defaults = {key: value for key, value in given.items() if key in accepted}
    groups = [dict(group) for group in optimizer.param_groups]
    saved = optimizer.state_dict()
    state = {key: table.translated(x) or x for key, x in saved["state"].items()}
    saved["state"] = tree_map_only(torch.Tensor, _copy, state)
    if match.habits and not isinstance(optimizer, Optimizer):
        for index, pair in enumerate(zip(groups, saved["param_groups"], strict=True)):
            for group in pair:
                group.update(implied_options(match.habits, optimizer, index))
    converted: Optimizer = ours(groups, **defaults)
    converted.load_state_dict(saved)
    for group, original in zip(converted.param_groups, optimizer.param_groups, strict=True):
        original.update({key: x for key, x in group.items() if key not in original})
    converted.param_groups = optimizer.param_groups
    step_hooks.share(optimizer, converted)
    Family([converted, optimizer])
    return converted


@functools.singledispatch
def prepare(optimizer: torch.optim.Optimizer) -> table.Match | None:
    """The entry to convert it by, or None if it is ours already. Raises if there is neither."""
    if isinstance(optimizer, Optimizer):
        return None
    kind = type(optimizer)
    if reason := table.NOT_OFFERED.get(kind.__module__):
        raise TypeError(f"Cannot convert {kind.__name__}: {reason}")
    if (match := table.match_of(kind)) is None:
        known = ", ".join(dict.fromkeys(match.module for match in table.MATCHES))
        raise TypeError(
            f"Cannot convert {kind.__module__}.{kind.__qualname__}: only certain classes of "
            f"{known} are known. A subclass or another optimizer may compute something else."
        )
    if why := match.obstacle() or (match.habits and match.habits.obstacle(optimizer)):
        raise TypeError(f"Cannot convert {match.title}, {why}")
    return match


def implied_options(habits: Habits, optimizer: Any, index: int) -> dict[str, Any]:
    """The options that make ours treat this group as its library would."""
    params = optimizer.param_groups[index]["params"]
    bits = [habits.state_bits(optimizer, index, place, x) for place, x in enumerate(params)]
    wide = [i for i, x in enumerate(params) if bits[i] != 8 or x.dtype is torch.float64]
    if len(wide) < len(params):
        return {**habits.options, "state_bits": 8, options.FLOAT_STATE: tuple(wide)}
    if 32 in bits and any(param.itemsize == 2 for param in params):
        return {**habits.options, "state_dtype": torch.float32}
    return dict(habits.options)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_xla(tensor) else tensor.detach().clone()  # On XLA, loading copies.

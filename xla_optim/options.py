"""The keyword-only options that every optimizer takes, and the checks that all options get."""

import math
import numbers
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xla_optim.transforms import TRANSFORMS

EXECUTION_FLAGS = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
    "per_shard": False,
}
# A group holds one of these only when it is set, so that a plain group equals torch's.
DEFAULTS: dict[str, Any] = EXECUTION_FLAGS | {
    name: default for kind in TRANSFORMS for name, default in kind.defaults.items()
}
FLAGS = (*EXECUTION_FLAGS, *(name for name, x in DEFAULTS.items() if isinstance(x, bool)))
STATIC = frozenset({*FLAGS, *(name for kind in TRANSFORMS for name in kind.static)})
FEATURES = tuple(name for name in DEFAULTS if name not in (*EXECUTION_FLAGS, "maximize"))
OPT_IN = tuple(name for kind in TRANSFORMS if kind.opt_in for name in kind.defaults)
WHOLE_OPTIMIZER = tuple(
    name for kind in TRANSFORMS if kind.whole_optimizer for name in kind.defaults
)
# In a group with `state_bits`, the places of the parameters whose state stays in float32. It comes
# from the habits of another library's optimizer.
FLOAT_STATE = "float_state"
_PLAIN = (float, int, bool, type(None))


def merge(
    owner: str, defaults: Mapping[str, Any], extra: Mapping[str, Any], of_rule: Mapping[str, Any]
) -> dict[str, Any]:
    known = {**DEFAULTS, **of_rule}
    for name in extra:
        if name not in known:
            raise TypeError(f"{owner}.__init__() got an unexpected keyword argument {name!r}")
    return {**defaults, **{name: x for name, x in extra.items() if not same(x, known[name])}}


def same(a: Any, b: Any) -> bool:
    """Whether two values of an option are equal, as far as that shows without reading a tensor."""
    return a is b or (not (isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor)) and a == b)


def get(group: Mapping[str, Any], name: str) -> Any:
    return group.get(name, DEFAULTS[name])


def is_set(group: Mapping[str, Any], name: str) -> bool:
    return not same(get(group, name), DEFAULTS[name])


def traced_name(name: str) -> str:
    """A program's name for an `OPT_IN` option, which keeps it apart from a rule's own."""
    return f"_{name}"


def in_force(group: Mapping[str, Any], opted_in: Collection[str]) -> dict[str, Any]:
    """The group's value for each of our options.

    A key from `OPT_IN` that the constructor did not turn on is the script's own, and is ignored."""
    found = dict(zip(DEFAULTS, map(group.get, DEFAULTS, DEFAULTS.values()), strict=True))
    return found | {name: DEFAULTS[name] for name in OPT_IN if name not in opted_in}


def check_group(
    defaults: Mapping[str, Any], group: Mapping[str, Any], index: int, opted_in: Collection[str]
) -> None:
    """Checks that each option has its default's type. As in torch, a group's may have any value."""
    where, ours = f" in group {index}", in_force(group, opted_in)
    for name, default in defaults.items():
        value = group.get(name, default)
        if name not in DEFAULTS and (value is not default or type(value) not in _PLAIN):
            check_kind(name, default, value, where)
    if all(map(operator.is_, ours.values(), DEFAULTS.values())):
        return
    for name in FLAGS:
        if ours[name] is not DEFAULTS[name]:
            _check_flag(name, ours[name], where)
    for kind in TRANSFORMS:
        kind.check(ours)
    if ours["differentiable"]:
        if ours["fused"]:
            raise RuntimeError("`fused` does not support `differentiable`")
        for name in FEATURES:
            if is_set(ours, name) and (name, ours[name]) != ("rounding", "nearest"):
                raise ValueError(f"differentiable=True cannot be combined with {name}")


def check_number(name: str, value: Any, where: str = "") -> None:
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) != 1:
            raise ValueError(f"Tensor {name} must be 1-element{where}")
    elif not isinstance(value, float | int | numbers.Real):
        hint = " YAML reads 1e-3 as text: write 1.0e-3." if isinstance(value, str) else ""
        raise TypeError(f"Option {name!r}{where} must be a number, not {value!r}.{hint}")


def check_kind(name: str, default: Any, value: Any, where: str) -> None:
    if type(value) is type(default) and type(value) in _PLAIN:
        return
    if type(value) is type(default) is tuple and set(map(type, value)) == {float}:
        return
    is_wrong = _is_number(default) and isinstance(value, str | Mapping | torch.Tensor)
    if isinstance(default, bool):
        _check_flag(name, value, where)
    elif is_wrong or (name == "lr" and default is not None):
        check_number(name, value, where)
    elif isinstance(default, tuple | list) and default and all(map(_is_number, default)):
        if isinstance(value, str | numbers.Real):
            raise TypeError(f"Option {name!r}{where} must be {len(default)} numbers, not {value!r}")
        for item in value if isinstance(value, tuple | list) else ():
            check_kind(name, 0.0, item, where)


def _is_number(value: Any) -> bool:
    return isinstance(value, float | numbers.Real) or (
        torch.is_tensor(value) and value.numel() == 1
    )


def _check_flag(name: str, value: Any, where: str) -> None:
    if isinstance(value, str):  # Any text is true, "false" too.
        raise TypeError(f"Option {name!r}{where} must be True or False, not {value!r}")


def inherit_whole_optimizer(
    first: Mapping[str, Any], as_read: Mapping[str, Any], new: dict[str, Any]
) -> None:
    """A new group takes these from the first, where they may have changed since construction."""
    for name in WHOLE_OPTIMIZER:
        if name in first and name in as_read:
            new.setdefault(name, first[name])


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    for name in WHOLE_OPTIMIZER if len(groups) > 1 else ():
        default = DEFAULTS[name]
        first, *others = [group.get(name, default) for group in groups]
        for value in others:
            if value is not first and value != first:
                raise ValueError(
                    f"{name} applies to all gradients together, so every parameter group must "
                    f"have the same value, not {first!r} and {value!r}"
                )

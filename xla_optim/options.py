"""The keyword-only options that every optimizer takes, and their checks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

# A group holds one of these only when it is set, so that a plain group equals torch's.
DEFAULTS: dict[str, Any] = {
    "foreach": None,
    "fused": None,
    "capturable": False,
    "differentiable": False,
    "maximize": False,
    "state_dtype": None,
    "master_weights": False,
    "rounding": "nearest",
    "max_grad_norm": None,
    "grad_norm_type": 2.0,
    "skip_nonfinite": False,
}
EXECUTION_FLAGS = ("foreach", "fused", "capturable", "differentiable")
_WHOLE_OPTIMIZER = ("max_grad_norm", "grad_norm_type", "skip_nonfinite")
_FEATURES = ("state_dtype", "master_weights", "rounding", *_WHOLE_OPTIMIZER)
_ROUNDINGS = ("nearest", "kahan", "stochastic")
_STATE_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def merge(owner: str, defaults: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    for name in extra:
        if name not in DEFAULTS:
            raise TypeError(f"{owner}.__init__() got an unexpected keyword argument {name!r}")
    return {**defaults, **{name: x for name, x in extra.items() if not _is_default(name, x)}}


def _is_default(name: str, value: Any) -> bool:
    return not isinstance(value, torch.Tensor) and bool(value == DEFAULTS[name])


def get(group: Mapping[str, Any], name: str) -> Any:
    return group.get(name, DEFAULTS[name])


def check_group(group: Mapping[str, Any]) -> None:
    state_dtype, rounding = get(group, "state_dtype"), get(group, "rounding")
    max_norm, norm_type = get(group, "max_grad_norm"), get(group, "grad_norm_type")
    if state_dtype not in _STATE_DTYPES:
        raise ValueError(f"state_dtype must be one of {_STATE_DTYPES}, not {state_dtype!r}")
    if rounding not in _ROUNDINGS:
        raise ValueError(f"rounding must be one of {_ROUNDINGS}, not {rounding!r}")
    if get(group, "master_weights") and rounding != "nearest":
        raise ValueError(
            f"master_weights=True and rounding={rounding!r} are two remedies for the same lost "
            "digits. Choose one."
        )
    if isinstance(max_norm, bool | str) or (max_norm is not None and not max_norm > 0):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_norm!r}")
    if norm_type not in (2, math.inf, "inf"):
        raise ValueError(f"grad_norm_type must be 2 or inf, not {norm_type!r}")
    if max_norm is None and norm_type != 2:
        raise ValueError("grad_norm_type has no effect without max_grad_norm")
    if get(group, "differentiable"):
        if get(group, "fused"):
            raise RuntimeError("`fused` does not support `differentiable`")
        for name in _FEATURES:
            if not _is_default(name, get(group, name)):
                raise ValueError(f"differentiable=True cannot be combined with {name}")


def inherit_whole_optimizer(first: Mapping[str, Any], new: dict[str, Any]) -> None:
    """A checkpoint or a scheduler may have moved these away from the constructor's values."""
    for name in _WHOLE_OPTIMIZER:
        if name in first:
            new.setdefault(name, first[name])


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    for name in _WHOLE_OPTIMIZER:
        first = get(groups[0], name)
        for group in groups[1:]:
            if (value := get(group, name)) is not first and value != first:
                raise ValueError(
                    f"{name} applies to all gradients together, so every parameter group must "
                    f"have the same value, not {first!r} and {value!r}"
                )

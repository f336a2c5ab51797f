"""The keyword-only options that every optimizer takes, and their checks."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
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
FLAGS = (*EXECUTION_FLAGS, "maximize", "master_weights", "skip_nonfinite")
_WHOLE_OPTIMIZER = ("max_grad_norm", "grad_norm_type", "skip_nonfinite")
FEATURES = ("state_dtype", "master_weights", "rounding", *_WHOLE_OPTIMIZER)
_ROUNDINGS = ("nearest", "kahan", "stochastic")
_STATE_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


def merge(owner: str, defaults: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    for name in extra:
        if name not in DEFAULTS:
            raise TypeError(f"{owner}.__init__() got an unexpected keyword argument {name!r}")
    return {**defaults, **{name: x for name, x in extra.items() if not _is_default(name, x)}}


def _is_default(name: str, value: Any) -> bool:
    return same(value, DEFAULTS[name])


def same(a: Any, b: Any) -> bool:
    """Whether two values of an option are equal, as far as that shows without reading a tensor."""
    return a is b or (
        not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor) and a == b
    )


def get(group: Mapping[str, Any], name: str) -> Any:
    return group.get(name, DEFAULTS[name])


def is_set(group: Mapping[str, Any], name: str) -> bool:
    return not _is_default(name, get(group, name))


def check_group(defaults: Mapping[str, Any], group: Mapping[str, Any], index: int) -> None:
    """Each option must be of its default's kind. As in torch, its value is the user's business."""
    for name, default in defaults.items():
        if name not in DEFAULTS:
            _check_kind(name, default, group.get(name, default), f" in group {index}")
    check_features(group, index)


def check_number(name: str, value: Any, where: str = "") -> None:
    if isinstance(value, torch.Tensor | np.ndarray):
        if math.prod(value.shape) != 1:
            raise ValueError(f"Tensor {name} must be 1-element{where}")
    elif not isinstance(value, numbers.Real):
        hint = " YAML reads 1e-3 as text: write 1.0e-3." if isinstance(value, str) else ""
        raise TypeError(f"Option {name!r}{where} must be a number, not {value!r}.{hint}")


def _check_kind(name: str, default: Any, value: Any, where: str) -> None:
    if isinstance(default, bool):
        _check_flag(name, value, where)
    elif (name == "lr" and default is not None) or (
        _is_number(default) and isinstance(value, str | Mapping | torch.Tensor)
    ):
        check_number(name, value, where)
    elif isinstance(default, tuple | list) and default and all(map(_is_number, default)):
        if isinstance(value, str | numbers.Real):
            raise TypeError(f"Option {name!r}{where} must be {len(default)} numbers, not {value!r}")
        for item in value if isinstance(value, tuple | list) else ():
            _check_kind(name, 0.0, item, where)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (torch.is_tensor(value) and value.numel() == 1)


def _check_flag(name: str, value: Any, where: str) -> None:
    if isinstance(value, str):  # Any text is true, "false" too.
        raise TypeError(f"Option {name!r}{where} must be True or False, not {value!r}")


def keeps_float16_state(group: Mapping[str, Any], *, divides_by_it: bool) -> bool:
    if state_dtype := get(group, "state_dtype"):
        return state_dtype is torch.float16
    has_float16 = any(param.dtype is torch.float16 for param in group["params"])
    return divides_by_it and has_float16 and not get(group, "master_weights")


def check_features(group: Mapping[str, Any], index: int) -> None:
    for name in FLAGS:
        _check_flag(name, get(group, name), f" in group {index}")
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
    if max_norm is not None and (
        isinstance(max_norm, bool) or not (_is_number(max_norm) and max_norm > 0)
    ):
        raise ValueError(f"max_grad_norm must be a positive number or None, not {max_norm!r}")
    if norm_type not in (2, math.inf, "inf"):
        raise ValueError(f"grad_norm_type must be 2 or inf, not {norm_type!r}")
    if max_norm is None and norm_type != 2:
        raise ValueError("grad_norm_type has no effect without max_grad_norm")
    if get(group, "differentiable"):
        if get(group, "fused"):
            raise RuntimeError("`fused` does not support `differentiable`")
        for name in FEATURES:
            if not _is_default(name, get(group, name)):
                raise ValueError(f"differentiable=True cannot be combined with {name}")


def inherit_whole_optimizer(first: Mapping[str, Any], new: dict[str, Any]) -> None:
    """A checkpoint or a scheduler may have moved these away from the constructor's values."""
    for name in _WHOLE_OPTIMIZER:
        if name in first:
            new.setdefault(name, first[name])


def check_agreement(groups: Sequence[Mapping[str, Any]]) -> None:
    for name in _WHOLE_OPTIMIZER:
        for group in groups[1:]:
            first = get(groups[0], name)
            if (value := get(group, name)) is not first and value != first:
                raise ValueError(
                    f"{name} applies to all gradients together, so every parameter group must "
                    f"have the same value, not {first!r} and {value!r}"
                )

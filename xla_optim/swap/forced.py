"""The options that `xla-optim run --option` turns on for a script's optimizers."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from xla_optim import config, options
from xla_optim.swap.notices import notify_once

_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")}
_SHORT_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_FOR_16_BITS, _STORAGE = ("rounding", "master_weights"), ("state_bits", "state_dtype")
# Each option's spellings, or None if it takes a positive number. `ema_decay` is missing, because
# an unchanged script could not use the average.
_CHOICES: dict[str, Mapping[str, Any] | None] = {
    "rounding": {name: name for name in ("nearest", "kahan", "stochastic")},
    "master_weights": config.BOOLEANS,
    "state_dtype": _DTYPES | _SHORT_DTYPES,
    "state_bits": {"8": 8},
    "max_grad_norm": None,
    "grad_norm_type": {"2": 2.0, "2.0": 2.0, "inf": math.inf},
    "skip_nonfinite": config.BOOLEANS,
}

OPTIONS: dict[str, Any] = {}  # Those in force in this process.


def parse(texts: Iterable[str]) -> dict[str, Any]:
    """Reads `NAME=VALUE` pairs, of which one text may hold several, with commas between."""
    found: dict[str, Any] = {}
    for pair in filter(str.strip, ",".join(texts).split(",")):
        typed, _, text = (part.strip().strip("'\"") for part in pair.partition("="))
        name = typed.lower().replace("-", "_")
        if found and "=" not in pair and name not in _CHOICES:
            raise ValueError(
                f"{typed!r} follows {[*found][-1]} after a comma, which separates options. Write "
                "NAME=VALUE, and numbers with a decimal point."
            )
        if name not in _CHOICES:
            raise ValueError(f"{typed!r} is not an option. Choose from: {', '.join(_CHOICES)}.")
        value = _read_value(name, text)
        if found.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, as {found[name]} and as {value}.")
    options.check_group({}, found, 0, ())
    return found


def _read_value(name: str, text: str) -> Any:
    if choices := _CHOICES[name]:
        if (spelling := text.lower().removeprefix("torch.")) in choices:
            return choices[spelling]
        raise ValueError(f"{name}={text!r} is not valid. Choose one of: {', '.join(choices)}.")
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise ValueError(f"{name}={text!r} is not valid. It must be a positive number.")


def check_unswapped(
    optimizer: torch.optim.Optimizer,
    why: str,
    *,
    apart_from: Collection[str] = (),
    is_strict: bool = False,
) -> None:
    """Raises if an option would have changed the updates of this optimizer, which lacks it.

    A way to store state gets only a notice, unless `is_strict`.
    """
    groups, name = optimizer.param_groups, type(optimizer).__name__
    is_narrow = any(param.itemsize == 2 for group in groups for param in group["params"])
    usual_rounding = "stochastic" if hasattr(optimizer, "_xla_optim_stepper") else "nearest"
    for option, value in OPTIONS.items():
        is_idle = value in (False, usual_rounding) or (option in _FOR_16_BITS and not is_narrow)
        if is_idle or option in apart_from:
            continue
        if option in _STORAGE and not is_strict:
            notify_once(f"{option}={value} does not apply to {name}, {why}")
        elif option != "grad_norm_type":
            raise RuntimeError(f"xla-optim run cannot apply {option}={value} to {name}, {why}")


def as_texts(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]

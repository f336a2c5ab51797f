"""The options that `xla-optim run --option` turns on for a script's optimizers."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from xla_optim import config, options

_DTYPES = {name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "float64")} | {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
}


def _one_of(choices: Mapping[str, Any]) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        if text not in choices:
            raise ValueError(f"Choose one of: {', '.join(choices)}")
        return choices[text]

    return read


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not number > 0:
        raise ValueError("It must be a positive number")
    return number


# `ema_decay` is missing, because a script that does not know of us could not use the average.
_READERS: dict[str, Callable[[str], Any]] = {
    "rounding": _one_of({name: name for name in ("nearest", "kahan", "stochastic")}),
    "master_weights": _one_of(config.BOOLEANS),
    "state_dtype": _one_of(_DTYPES),
    "max_grad_norm": _positive,
    "grad_norm_type": _one_of({"2": 2.0, "2.0": 2.0, "inf": math.inf}),
    "skip_nonfinite": _one_of(config.BOOLEANS),
}


def parse(texts: Iterable[str]) -> dict[str, Any]:
    """Reads `NAME=VALUE` pairs, of which one text may hold several, with commas between."""
    found: dict[str, Any] = {}
    for pair in filter(str.strip, ",".join(texts).split(",")):
        typed, _, text = (part.strip().strip("'\"") for part in pair.partition("="))
        name = typed.lower().replace("-", "_")
        if name not in _READERS:
            raise ValueError(f"{typed!r} is not an option. Choose from: {', '.join(_READERS)}.")
        try:
            value = _READERS[name](text.lower().removeprefix("torch."))
        except ValueError as error:
            raise ValueError(f"{name}={text!r} is not valid. {error}.") from None
        if found.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, as {found[name]} and as {value}.")
    options.check_group({}, found, 0, ())
    return found


def as_texts(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]

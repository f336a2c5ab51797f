"""The ways to train that the benchmark compares: one `Mode` for each row of its table."""

import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from xla_optim import config, optimizers

_SWITCHES = [
    ("unfunctionalized", "functionalization off", config.XLA_SWITCH),
    ("torch_switch", "torch's switch", config.TORCH_SWITCH),
    ("shim", "our shim", config.SHIM_SWITCH),
]


@dataclass(frozen=True)
class Mode:
    key: str
    label: str
    optimizer: str = ""  # The import path of its class, or empty for no optimizer.
    options: dict[str, Any] = field(default_factory=dict)
    switch: str | None = None  # An environment variable to set.
    wrapper: str | None = None  # What the model runs under: "compile" or "capture".

    def environment(self) -> dict[str, str]:
        """This process's environment, with only the mode's own switch on."""
        switches = [switch for _, _, switch in _SWITCHES]
        inherited = {name: x for name, x in os.environ.items() if name not in switches}
        return inherited | ({self.switch: "1"} if self.switch else {})


def for_optimizer(name: str, *, extended: bool) -> list[Mode]:
    """Ours and its peers. `extended` adds the switches that speed torch's up, and our features."""
    stock, ours = f"torch.optim.{name}", f"xla_optim.{name}"
    modes = [Mode("none", "no optimizer")]
    if hasattr(torch.optim, name):
        modes.append(Mode("torch", stock, stock))
        modes += [
            Mode(key, f"  with {label}", stock, switch=switch)
            for key, label, switch in _SWITCHES
            if extended and (key != "torch_switch" or config.torch_has_own_switch())
        ]
    if name == "TransformersAdafactor" and importlib.util.find_spec("transformers"):
        modes.append(Mode("torch", "transformers.Adafactor", "transformers.Adafactor"))
    if name in ("Adam", "AdamW", "SGD"):
        modes.append(Mode("syncfree", f"syncfree.{name}", f"torch_xla.amp.syncfree.{name}"))
    modes.append(Mode("ours", ours, ours))
    if extended:
        guards = {"max_grad_norm": 1e3, "skip_nonfinite": True}
        modes += [
            Mode("guarded", "  with clipping and skipping", ours, guards),
            Mode("ema", "  with ema_decay", ours, {"ema_decay": 0.999}),
            Mode("compiled", "  with the model under openxla", ours, wrapper="compile"),
            Mode("captured", "  with xla_optim.capture", ours, wrapper="capture"),
        ]
    return modes


def for_whole_step(name: str) -> list[Mode]:
    """The stock optimizer and ours, then ours with each way to avoid tracing the model."""
    keys = ("torch", "ours", "compiled", "captured")
    return [mode for mode in for_optimizer(name, extended=True) if mode.key in keys]


def all_of_ours() -> list[Mode]:
    names = sorted(optimizers.BY_NAME, key=lambda name: name != "Adam")
    return [Mode(name, f"xla_optim.{name}", f"xla_optim.{name}") for name in names]

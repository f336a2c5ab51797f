"""The contenders."""

import importlib.util
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from xla_optim import config, optimizers


@dataclass(frozen=True)
class Mode:
    key: str
    label: str
    library: str  # "none", "torch", "transformers", "syncfree" or "xla_optim".
    optimizer: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    switch: str | None = None  # An environment variable to set.
    wrapper: str | None = None  # What the model runs under: "compile" or "capture".

    def environment(self) -> dict[str, str]:
        """This process's, with only the mode's own switch on."""
        switches = (config.SHIM_SWITCH, config.TORCH_SWITCH, config.XLA_SWITCH)
        inherited = {name: x for name, x in os.environ.items() if name not in switches}
        return inherited | ({self.switch: "1"} if self.switch else {})


def for_optimizer(name: str, *, extended: bool) -> list[Mode]:
    """Ours and its peers. `extended` adds the switches that speed torch's up, and our features."""
    modes = [Mode("none", "no optimizer", "none")]
    if hasattr(torch.optim, name):
        modes.append(Mode("torch", f"torch.optim.{name}", "torch", name))
        switches = [
            ("unfunctionalized", "functionalization off", config.XLA_SWITCH),
            ("torch_switch", "torch's switch", config.TORCH_SWITCH),
            ("shim", "our shim", config.SHIM_SWITCH),
        ]
        modes += [
            Mode(key, f"  with {label}", "torch", name, switch=switch)
            for key, label, switch in switches
            if extended and (key != "torch_switch" or config.torch_has_own_switch())
        ]
    if name == "TransformersAdafactor" and importlib.util.find_spec("transformers"):
        modes.append(Mode("torch", "transformers.Adafactor", "transformers", "Adafactor"))
    if name in ("Adam", "AdamW", "SGD"):
        modes.append(Mode("syncfree", f"syncfree.{name}", "syncfree", name))
    modes.append(Mode("ours", f"xla_optim.{name}", "xla_optim", name))
    if extended:
        options = {"max_grad_norm": 1e3, "skip_nonfinite": True}
        modes.append(Mode("guarded", "  with clipping and skipping", "xla_optim", name, options))
        modes.append(Mode("ema", "  with ema_decay", "xla_optim", name, {"ema_decay": 0.999}))
        modes += _with_wrapped_model(name)
    return modes


def for_whole_step(name: str) -> list[Mode]:
    """The stock optimizer and ours, then ours with each way to avoid tracing the model."""
    plain = [mode for mode in for_optimizer(name, extended=False) if mode.key in ("torch", "ours")]
    return plain + _with_wrapped_model(name)


def _with_wrapped_model(name: str) -> list[Mode]:
    return [
        Mode("compiled", "  with the model under openxla", "xla_optim", name, wrapper="compile"),
        Mode("captured", "  with xla_optim.capture", "xla_optim", name, wrapper="capture"),
    ]


def all_of_ours() -> list[Mode]:
    names = sorted(optimizers.BY_NAME, key=lambda name: name != "Adam")
    return [Mode(name, f"xla_optim.{name}", "xla_optim", name) for name in names]

"""``xla-optim doctor --check``: every optimizer and feature, against float64 on the CPU."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_optim import optimizers
from xla_optim.backends.platforms import platform_of

_STEPS = 7  # RAdam switches to its adaptive update at the sixth.
_BAD_STEP = 2
# Small and equal ones are packed on XLA, and a large one spans several of a kernel's tiles.
_SHAPES = [(264, 256), (5, 3), (5, 3), (1031,)]
_GUARDS = {"max_grad_norm": 1.0, "skip_nonfinite": True}
_RATES = {"Adadelta": 5.0, "TransformersAdafactor": None, "Prodigy": 1.0}
_NEEDED: dict[str, dict[str, Any]] = {"SGD": {"momentum": 0.9}, "Prodigy": {"d0": 0.01}}
_STORAGE_OPTIONS = ("master_weights", "rounding", "state_dtype", "state_bits")
LEGEND = (
    "Each cell has the back end, and the largest difference from float64 on the CPU as a share of "
    f"the largest change in {_STEPS} steps. The limit is 1e-03, 5e-02 with bfloat16 and Muon, "
    "and 5e-01 with 8 bits."
)


class Row(NamedTuple):
    name: str
    options: dict[str, Any]
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        options = (f"{key}={x}" for key, x in self.options.items())
        narrow = ["bfloat16"] * (self.dtype is torch.bfloat16)
        return " ".join([self.name, *narrow, *options]).replace("torch.", "")

    @property
    def limit(self) -> float:
        if "state_bits" in self.options:
            return 0.5  # For the worst of 70,000 elements. A typical one is within 0.05.
        is_narrow = self.dtype is torch.bfloat16 or "state_dtype" in self.options
        return 5e-2 if is_narrow or self.name == "Muon" else 1e-3


ROWS = [
    *(Row(name, _NEEDED.get(name, {})) for name in optimizers.BY_NAME),
    Row("AdamW", {"maximize": True, "ema_decay": 0.5}),
    Row("AdamW", {"skip_nonfinite": True}),
    Row("SGD", {"max_grad_norm": 50.0}),
    Row("Adafactor", _GUARDS),
    Row("AdamW", {"state_dtype": torch.bfloat16}),
    Row("AdamW", {"state_bits": 8}),
    Row("AdamW", {}, torch.bfloat16),
    Row("AdamW", {"master_weights": True}, torch.bfloat16),
    Row("AdamW", {"rounding": "kahan"}, torch.bfloat16),
    Row("AdamW", {"rounding": "stochastic"}, torch.bfloat16),
]


def check(devices: Sequence[torch.device], problems: list[str]) -> Iterator[str]:
    """The lines of a Markdown table, each as soon as it is known. Failures go into `problems`."""
    columns = {device.type: (device, dict[str, Any]()) for device in devices}
    if "cuda" in columns:
        columns["cuda, fused=True"] = columns["cuda"][0], {"fused": True}
    width = max(len(str(row)) for row in ROWS)

    def line(first: str, cells: Sequence[str]) -> str:
        return " | ".join([f"| {first:<{width}}", *(f"{cell:<20}" for cell in cells)]) + " |"

    yield line("optimizer", list(columns))
    yield line("-" * width, ["-" * 20] * len(columns))
    for row in ROWS:
        cells = []
        for title, (device, flags) in columns.items():
            cell, problem = (
                ("-", None) if flags and row.name == "Muon" else _try(row, device, flags)
            )
            cells.append(f"{cell} FAILED" if problem else cell)
            problems += [f"{row} on {title}: {problem}"] if problem else []
        yield line(str(row), cells)


def _try(row: Row, device: torch.device, flags: dict[str, Any]) -> tuple[str, str | None]:
    plain = {key: x for key, x in row.options.items() if key not in _STORAGE_OPTIONS}
    try:
        exact = Row(row.name, plain | {"foreach": False}, torch.float64)
        expected, _ = _changes(exact, torch.device("cpu"))
        actual, backend = _changes(row._replace(options=row.options | flags), device)
    except Exception as error:  # The other rows still belong in the report.
        return "error", f"{type(error).__name__}: {error}"
    difference = float((actual - expected).abs().max() / expected.abs().max())
    problem = None if difference <= row.limit else f"it differs by {difference:.1e}"
    return f"{backend} {difference:.0e}", problem


def _changes(row: Row, device: torch.device) -> tuple[Tensor, str]:
    """How far training has moved the weights, and their average if there is one."""
    platform, generator = platform_of(device), torch.Generator().manual_seed(0)
    shapes = [shape for shape in _SHAPES if row.name != "Muon" or len(shape) == 2]

    def draw(scale: float) -> list[Tensor]:
        return [scale * torch.randn(shape, generator=generator) for shape in shapes]

    def put(tensor: Tensor) -> Tensor:
        return platform.transfer(tensor.bfloat16().to(row.dtype), device)

    def read() -> Tensor:
        return torch.cat([x.double().flatten() for x in platform.fetch(params)])

    params = [put(x).requires_grad_() for x in draw(0.1)]
    start, signs = read(), [x.sign() for x in draw(1.0)]
    optimizer = optimizers.BY_NAME[row.name](params, lr=_RATES.get(row.name, 0.05), **row.options)
    getattr(optimizer, "train", lambda: None)()
    for step in range(_STEPS):
        # The signs stay fixed, so that rounding cannot reverse Lion's or Rprop's step.
        grads = [sign * (0.5 + x.abs()) for sign, x in zip(signs, draw(1.0), strict=True)]
        if step == _BAD_STEP and row.options.get("skip_nonfinite"):
            grads[0][-1, -1] = math.nan
        for param, grad in zip(params, grads, strict=True):
            param.grad = put(grad)
        optimizer.step()
        platform.settle(params)
    changes = [read() - start]
    if "ema_decay" in row.options:
        with optimizer.averaged():
            changes.append(read() - start)
    return torch.cat(changes), "+".join(sorted({x.backend for x in optimizer.backends()}))

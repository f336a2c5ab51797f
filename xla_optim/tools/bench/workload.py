"""A model that the benchmark trains, together with its batches."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]  # The keyword arguments of the model's forward.


@dataclass(frozen=True)
class Workload:
    build: Callable[[torch.device], nn.Module]
    batch: Callable[[], Batch]
    loss_of: Callable[[Any], Tensor] = lambda output: output
    packages: tuple[str, ...] = ()  # What `build` imports, beyond our own dependencies.

    def missing_packages(self) -> list[str]:
        return [name for name in self.packages if importlib.util.find_spec(name) is None]

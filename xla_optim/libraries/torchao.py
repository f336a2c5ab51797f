"""torchao's 8-bit Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from xla_optim.libraries.habits import Habits

_FEWEST_QUANTIZED = 4096


class Torchao(Habits):
    def __init__(self, *, decoupled: bool) -> None:
        self.options = {"decoupled_weight_decay": decoupled}

    def state_bits(self, optimizer: Any, group: int, place: int, param: Tensor) -> int:
        size = param.numel()
        fits = size >= _FEWEST_QUANTIZED and size % int(optimizer.block_size) == 0
        return 8 if fits and not optimizer.param_groups[group]["amsgrad"] else 32

    def translated(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        coded = {key: x for key, x in state.items() if type(x).__module__.startswith("torchao.")}
        decoded = {key: x.cpu().dequantize() for key, x in coded.items()}
        return {**state, **decoded} if coded else None

"""bitsandbytes' Adam and AdamW. Both decouple their weight decay."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xla_optim.libraries.habits import Habits

_WRAPPER = "__bnb_optimizer_quant_state__"  # Recent releases nest their tensors under this key.
_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_BLOCK_SIZES = (256, 2048)  # The second is that of releases before 0.44.
_STORAGE = ("optim_bits", "min_8bit_size", "block_wise")
_WITHOUT_EFFECT = {"max_unorm": 0.0, "skip_zeros": False, "percentile_clipping": 100, "alpha": 0.0}


class Bitsandbytes(Habits):
    options: Mapping[str, Any] = {"amsgrad": False, "decoupled_weight_decay": True}

    def obstacle(self, optimizer: Any) -> str | None:
        optimizer.check_overrides()
        for index, group in enumerate(optimizer.param_groups):
            usual = {**group, **_WITHOUT_EFFECT}
            for place in range(len(group["params"])):
                for name, value in optimizer.get_config(index, place, group).items():
                    expected = usual.get(name)
                    if name not in _STORAGE and value is not expected and value != expected:
                        return f"which has {name}={value!r} for a parameter of group {index}"
        return None

    def state_bits(self, optimizer: Any, group: int, place: int, param: Tensor) -> int:
        config = optimizer.get_config(group, place, optimizer.param_groups[group])
        return 8 if config["optim_bits"] == 8 and param.numel() >= config["min_8bit_size"] else 32

    def translated(self, state: Mapping[str, Any]) -> Mapping[str, Any] | None:
        flat = {**state, **state.get(_WRAPPER, {})}
        if not all(f"state{number}" in flat for number in _MOMENTS):
            return None
        used = {_WRAPPER, *(x + n for n in _MOMENTS for x in ("state", "qmap", "absmax"))}
        rest = {key: value for key, value in flat.items() if key not in used}
        return rest | {name: _decoded(flat, number) for number, name in _MOMENTS.items()}


def _decoded(state: Mapping[str, Tensor], number: str) -> Tensor:
    """A byte picks a value from a table, and each block of bytes has a scale."""
    codes = state[f"state{number}"]
    if codes.dtype is not torch.uint8:
        return codes
    table, scales = state.get(f"qmap{number}"), state.get(f"absmax{number}")
    for size in _BLOCK_SIZES:
        if table is not None and scales is not None and len(scales) == -(-codes.numel() // size):
            values = table.cpu()[codes.cpu().reshape(-1).int()]
            return (values * scales.cpu().repeat_interleave(size)[: len(values)]).view(codes.shape)
    raise ValueError(f"bitsandbytes' state{number} lacks its table, or a scale for each block")

"""The stages that keep small updates from vanishing in 16-bit parameters and state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from xla_optim import ops
from xla_optim.graph import Operand, Value, iota
from xla_optim.rule import State
from xla_optim.tracing import rounding

MASTER = "master_weight"
COMPENSATION = "kahan_compensation"
ROUNDING_STEP = "rounding_step"
STATE_KEYS = frozenset({MASTER, COMPENSATION, ROUNDING_STEP})


@dataclass(frozen=True)
class Precision:
    param_dtype: torch.dtype
    state_dtype: torch.dtype
    master: bool
    rounding: str

    @classmethod
    def of(cls, options: Mapping[str, Any], param_dtype: torch.dtype) -> "Precision":
        master = bool(options.get("master_weights")) and _is_narrow(param_dtype)
        state_dtype = options.get("state_dtype") or (torch.float32 if master else param_dtype)
        return cls(param_dtype, state_dtype, master, options.get("rounding", "nearest"))

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.param_dtype, torch.float32)

    @property
    def effective_dtype(self) -> torch.dtype:
        """The dtype whose training this setting follows."""
        improved = self.master or self.rounding != "nearest"
        return self.compute_dtype if improved else self.param_dtype

    @property
    def _kahan(self) -> bool:
        return self.rounding == "kahan" and _is_narrow(self.param_dtype)

    @property
    def _noisy_param(self) -> bool:
        return self.rounding == "stochastic" and _is_narrow(self.param_dtype)

    @property
    def _noisy_state(self) -> bool:
        # Under Kahan too: rounded to nearest, a bfloat16 average with beta 0.999 never decays.
        narrowed = _is_narrow(self.state_dtype) and self.compute_dtype is torch.float32
        return self.rounding != "nearest" and narrowed

    def storage(self, key: str) -> torch.dtype:
        return {MASTER: torch.float32, COMPENSATION: self.param_dtype}.get(key, self.state_dtype)

    def init(self, param: Value) -> dict[str, Operand]:
        state: dict[str, Operand] = {}
        if self.master or self._kahan:
            # A zero master does not round to the parameter, so `widen` starts from the parameter.
            state[MASTER if self.master else COMPENSATION] = ops.zeros_like(param)
        if self._noisy_param or self._noisy_state:
            state[ROUNDING_STEP] = 0
        return state

    def widen(self, param: Value, state: State) -> Value:
        """The parameter with its hidden digits, unless they belong to weights since replaced."""
        if self.master:
            master = state[MASTER]
            return ops.where(rounding.nearest(master, self.param_dtype) == param, master, param)
        if self._kahan:
            digits = state[COMPENSATION]
            fits = abs(digits) <= abs(param) * torch.finfo(self.param_dtype).eps
            return ops.where(fits, param + digits, param)
        return param

    def narrow(
        self, param: Value, moments: State, old: State, index: Value
    ) -> tuple[Value, dict[str, Value]]:
        """The parameter and the state tensors as they are stored, with this stage's own state."""
        state = dict(moments)
        if ROUNDING_STEP in old:
            state[ROUNDING_STEP] = old[ROUNDING_STEP] + 1
            bits = rounding.random_bits(index, old[ROUNDING_STEP])
            if self._noisy_param:
                param = rounding.stochastic(param, self.param_dtype, rounding.uniform(bits, 0))
            if self._noisy_state:
                for stream, key in enumerate(moments, start=1):
                    dims = moments[key].node.dims
                    if dims == index.node.dims:
                        own_bits = bits
                    else:
                        own_bits = rounding.random_bits(iota(dims), old[ROUNDING_STEP])
                    noise = rounding.uniform(own_bits, stream)
                    state[key] = rounding.stochastic(moments[key], self.state_dtype, noise)
        if self.master:
            state[MASTER] = param
        if self.master or self._kahan:
            exact, param = param, rounding.nearest(param, self.param_dtype)
            if self._kahan:
                state[COMPENSATION] = exact - param
        return param, state


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.itemsize < 4

"""`rounding`: keeps small updates from vanishing in 16-bit parameters."""

from typing import ClassVar

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value, round_to
from xla_optim.rule import NewState, State
from xla_optim.transforms import stochastic
from xla_optim.transforms.base import Group, Result, Trace, Transform, with_own_state

COMPENSATION = "kahan_compensation"
_MODES = ("nearest", "kahan", "stochastic")


class Rounding(Transform):
    defaults: ClassVar = {"rounding": None}
    entries = (COMPENSATION,)
    keeps_idle_rows = True

    @classmethod
    def check(cls, group: Group) -> None:
        if (mode := group["rounding"]) not in (None, *_MODES):
            raise ValueError(f"rounding must be one of {_MODES}, not {mode!r}")
        if group["master_weights"] and mode not in (None, "nearest"):
            raise ValueError(
                f"master_weights=True and rounding={mode!r} are two remedies for the same lost "
                "digits. Choose one."
            )

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return trace.is_narrow and trace.rounding != "nearest"

    def init(self, param: Value) -> NewState:
        trace = self.trace
        trace.training_dtype = trace.dtype
        if trace.rounding == "stochastic":
            trace.needs_noise = True
            return self.inner.init(param)
        # The lost digits of a small float16 weight lie below the range of float16.
        is_short = trace.param_dtype is torch.float16
        trace.storage[COMPENSATION] = trace.dtype if is_short else trace.param_dtype
        own = {COMPENSATION: ops.zeros_like(param)}
        return with_own_state(self.inner.init(param), own, "rounding")

    def update(self, param: Value, grad: Value, state: State) -> Result:
        dtype = self.trace.param_dtype
        if self.trace.rounding == "stochastic":
            exact, new = self.inner.update(param, grad, state)
            noise = self.trace.random_bits(exact.node.dims, 0)
            return stochastic.rounder(self.trace, dtype)(exact, dtype, noise), new
        digits, size, info = state[COMPENSATION], abs(param), torch.finfo(dtype)
        if dtype is torch.float16:  # Its subnormals are common, and evenly spaced.
            size = ops.maximum(size, info.tiny)
        # Digits that are too large belong to weights that have since been replaced.
        exact = ops.where(abs(digits) <= size * info.eps, param + digits, param)
        exact, new = self.inner.update(exact, grad, state)
        rounded = round_to(exact, dtype)
        return rounded, {**new, COMPENSATION: exact - rounded}

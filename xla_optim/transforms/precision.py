"""`state_dtype` and `master_weights`: in which dtype state and weights are kept."""

from typing import ClassVar

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value, is_tensor, round_to
from xla_optim.rule import NewState, State
from xla_optim.transforms.base import Group, Inner, Result, Trace, Transform

MASTER = "master_weight"

_STATE_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Precision(Transform):
    defaults: ClassVar = {"state_dtype": None, "master_weights": False}

    def __init__(self, inner: Inner, trace: Trace) -> None:
        super().__init__(inner, trace)
        self._has_master = bool(trace.options["master_weights"]) and trace.is_narrow
        if self._has_master:
            trace.effective_dtype = trace.dtype

    @classmethod
    def check(cls, group: Group) -> None:
        if (dtype := group["state_dtype"]) not in _STATE_DTYPES:
            raise ValueError(f"state_dtype must be one of {_STATE_DTYPES}, not {dtype!r}")

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        has_master = trace.options["master_weights"] and trace.is_narrow
        dtype = trace.options["state_dtype"]
        return (
            bool(has_master)
            or dtype not in (None, trace.param_dtype)
            or (bool(dtype) and trace.has_wide_state)
        )

    def init(self, param: Value) -> NewState:
        state = dict(self.inner.init(param))
        dtype = self.trace.options["state_dtype"] or torch.float32
        self.trace.storage.update({key: dtype for key, x in state.items() if is_tensor(x)})
        if not self._has_master:
            return state
        self.trace.storage[MASTER] = torch.float32
        # A zero master does not round to the parameter, so it starts from the parameter.
        return self.with_own_state(state, {MASTER: ops.zeros_like(param)})

    def update(self, param: Value, grad: Value, state: State) -> Result:
        if not self._has_master:
            return self.inner.update(param, grad, state)
        # The hidden digits count unless they belong to weights that have since been replaced.
        master = state[MASTER]
        exact = ops.where(round_to(master, self.trace.param_dtype) == param, master, param)
        exact, new = self.inner.update(exact, grad, state)
        return exact, {**new, MASTER: exact}


def keeps_float16_state(group: Group, *, divides_by_it: bool) -> bool:
    if state_dtype := group.get("state_dtype"):
        return state_dtype is torch.float16
    has_float16 = any(param.dtype is torch.float16 for param in group["params"])
    return divides_by_it and has_float16 and not group.get("master_weights")

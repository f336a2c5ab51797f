"""`state_dtype` and `master_weights`: in which dtype state and weights are kept."""

from typing import ClassVar

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value, is_tensor, round_to
from xla_optim.rule import NewState, Rule, State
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
        return (
            bool(trace.options["master_weights"] and trace.is_narrow)
            or trace.options["state_dtype"] is not None
            or trace.state_dtype is not trace.param_dtype
        )

    def is_idle(self) -> bool:
        return set(self.trace.storage.values()) <= {self.trace.param_dtype}

    def init(self, param: Value) -> NewState:
        state = dict(self.inner.init(param))
        dtype = self.trace.state_dtype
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


def underflows(group: Group, rule: Rule) -> bool:
    """Whether the group asks for float16 state that the rule divides by."""
    return rule.divides_by_state and group.get("state_dtype") is torch.float16

"""`master_weights`: a float32 copy of each 16-bit parameter takes the updates."""

from typing import ClassVar

from xla_optim import ops
from xla_optim.ir.graph import Value, round_to
from xla_optim.rule import NewState, State
from xla_optim.transforms.base import Result, Trace, Transform, with_own_state

MASTER = "master_weight"


class MasterWeights(Transform):
    defaults: ClassVar = {"master_weights": False}
    entries = (MASTER,)
    keeps_idle_rows = True

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return trace.is_narrow and bool(trace.options["master_weights"])

    def init(self, param: Value) -> NewState:
        self.trace.training_dtype = self.trace.dtype
        state = self.inner.init(param)
        self.trace.storage[MASTER] = self.trace.dtype
        # A copy of zeros does not round to the parameter, so the first step replaces it.
        return with_own_state(state, {MASTER: ops.zeros_like(param)}, "master_weights")

    def update(self, param: Value, grad: Value, state: State) -> Result:
        # The copy counts unless it belongs to weights that have since been replaced.
        master = state[MASTER]
        exact = ops.where(round_to(master, self.trace.param_dtype) == param, master, param)
        exact, new = self.inner.update(exact, grad, state)
        return exact, {**new, MASTER: exact}

"""Divides the gradients by a scaler's `grad_scale` and, as torch does, leaves them unscaled."""

from xla_optim.ir.graph import Value
from xla_optim.rule import State
from xla_optim.transforms.base import Result, Trace, Transform

GRAD_SCALE = "grad_scale"


class Unscale(Transform):
    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return GRAD_SCALE in trace.given

    def update(self, param: Value, grad: Value, state: State) -> Result:
        factor = self.trace.hints["unscale"] = 1 / self.trace.global_number(GRAD_SCALE)
        # The rule gets it before it is rounded, where float16 would underflow.
        self.trace.new_grad = self.scaled_gradient(factor)
        return self.inner.update(param, self.trace.new_grad, state)

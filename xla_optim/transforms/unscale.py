"""Divides the gradients by a scaler's `grad_scale` and, as torch does, leaves them unscaled."""

from xla_optim.ir.graph import Value
from xla_optim.rule import State
from xla_optim.transforms.base import Result, Trace, Transform, scaled

GRAD_SCALE = "grad_scale"


class Unscale(Transform):
    only_scales = keeps_idle_rows = True

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return GRAD_SCALE in trace.given

    def update(self, param: Value, grad: Value, state: State) -> Result:
        # The rule gets the product before it is rounded, where float16 would underflow.
        self.trace.new_grad = scaled(grad, 1 / self.trace.global_number(GRAD_SCALE))
        return self.inner.update(param, self.trace.new_grad, state)

"""`maximize`: climbs the gradient."""

from typing import ClassVar

from xla_optim.ir.graph import Value
from xla_optim.rule import State
from xla_optim.transforms.base import Result, Trace, Transform


class Maximize(Transform):
    defaults: ClassVar = {"maximize": False}
    keeps_idle_rows = True

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return bool(trace.options["maximize"])

    def update(self, param: Value, grad: Value, state: State) -> Result:
        return self.inner.update(param, -grad, state)

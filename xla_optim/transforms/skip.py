"""`skip_nonfinite` and `found_inf`: keeps the old parameters and state after an overflow."""

import functools
import math
import operator
from typing import ClassVar

from xla_optim import ops
from xla_optim.ir.graph import Kind, Value
from xla_optim.rule import State
from xla_optim.transforms.base import Result, Trace, Transform
from xla_optim.transforms.clip import norm_kind

FOUND_INF, SKIPPED_STEPS = "found_inf", "skipped_steps"


class Skip(Transform):
    defaults: ClassVar = {"skip_nonfinite": False}
    whole_optimizer = only_scales = keeps_idle_rows = True
    counters = (SKIPPED_STEPS,)

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return bool(trace.options["skip_nonfinite"]) or FOUND_INF in trace.given

    def update(self, param: Value, grad: Value, state: State) -> Result:
        trace = self.trace
        reasons = [trace.global_number(FOUND_INF) != 0] if FOUND_INF in trace.given else []
        if trace.options["skip_nonfinite"]:
            reasons.append(~(self.norm_of_all(grad, norm_kind(trace)) < math.inf))
        skip = functools.reduce(operator.or_, reasons)
        skipped = trace.global_number(SKIPPED_STEPS, Kind.INT)
        trace.reports[SKIPPED_STEPS] = skipped + ops.where(skip, 1, 0)
        new_param, new = self.inner.update(param, grad, state)
        kept = {key: ops.where(skip, state[key], value) for key, value in new.items()}
        return ops.where(skip, param, new_param), kept

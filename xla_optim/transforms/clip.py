"""`max_grad_norm`: scales the update's gradients as `clip_grad_norm_` would."""

import math
import numbers
from typing import ClassVar

from torch import Tensor

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.ir.primitives import Combine
from xla_optim.rule import State
from xla_optim.transforms.base import Group, Result, Trace, Transform, scaled

GRAD_NORM = "grad_norm"

_EPSILON = 1e-6  # The one in torch.nn.utils.clip_grad_norm_.


class Clip(Transform):
    defaults: ClassVar = {"max_grad_norm": None, "grad_norm_type": 2.0}
    static = ("grad_norm_type",)
    whole_optimizer = only_scales = keeps_idle_rows = True

    @classmethod
    def check(cls, group: Group) -> None:
        limit, norm_type = group["max_grad_norm"], group["grad_norm_type"]
        is_number = isinstance(limit, numbers.Real | Tensor) and not isinstance(limit, bool)
        if limit is not None and not (is_number and limit > 0):
            raise ValueError(f"max_grad_norm must be a positive number or None, not {limit!r}")
        if norm_type not in (2, math.inf, "inf"):
            raise ValueError(f"grad_norm_type must be 2 or inf, not {norm_type!r}")
        if limit is None and norm_type != 2:
            raise ValueError("grad_norm_type has no effect without max_grad_norm")

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return trace.options["max_grad_norm"] is not None

    def update(self, param: Value, grad: Value, state: State) -> Result:
        norm = self.trace.reports[GRAD_NORM] = self.norm_of_all(grad, norm_kind(self.trace))
        limit = self.trace.options["max_grad_norm"]
        factor = ops.where(limit == math.inf, 1.0, ops.minimum(limit / (norm + _EPSILON), 1.0))
        return self.inner.update(param, scaled(grad, factor), state)


def norm_kind(trace: Trace) -> Combine:
    """The norm that clipping takes, or else the cheapest. Each is finite if its terms are."""
    is_euclidean = Clip.applies(trace) and trace.options["grad_norm_type"] == 2
    return Combine.NORM if is_euclidean else Combine.LARGEST

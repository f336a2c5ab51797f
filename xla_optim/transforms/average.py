"""`ema_decay`: a moving average of the weights, and the block in which the model has it."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from xla_optim import ops
from xla_optim.ir.graph import Value, round_to
from xla_optim.rule import NewState, State
from xla_optim.transforms.base import Group, Result, Trace, Transform, with_own_state

AVERAGE, AVERAGED_STEPS = "ema", "ema_step"


class Average(Transform):
    """``ema = decay * ema + (1 - decay) * weights``, from the weights before the first step."""

    defaults: ClassVar = {"ema_decay": None}
    opt_in = True
    entries = (AVERAGE,)

    @classmethod
    def check(cls, group: Group) -> None:
        decay = group["ema_decay"]
        if decay is None or (isinstance(decay, Tensor) and decay.numel() == 1):
            return
        if isinstance(decay, bool) or not (
            isinstance(decay, numbers.Real) and 0 <= float(decay) <= 1
        ):
            raise ValueError(f"ema_decay must be a number from 0 to 1, or None, not {decay!r}")

    @classmethod
    def applies(cls, trace: Trace) -> bool:
        return trace.options["ema_decay"] is not None

    def init(self, param: Value) -> NewState:
        # The first step copies the weights: they may yet be loaded, and XLA would read them here.
        own: NewState = {AVERAGED_STEPS: 0, AVERAGE: ops.zeros_like(param)}
        self.trace.storage[AVERAGE] = self.trace.dtype
        return with_own_state(self.inner.init(param), own, "ema_decay")

    def update(self, param: Value, grad: Value, state: State) -> Result:
        trace, steps = self.trace, state[AVERAGED_STEPS]
        new_param, new = self.inner.update(param, grad, state)
        stored = round_to(new_param, trace.param_dtype) if trace.is_narrow else new_param
        old = ops.where(steps == 0, param, state[AVERAGE])
        average = ops.lerp(old, stored, 1 - trace.options["ema_decay"])
        return new_param, {**new, AVERAGED_STEPS: steps + 1, AVERAGE: average}


def is_averaged(state: Mapping[str, Any]) -> bool:
    return AVERAGE in state and AVERAGED_STEPS in state


def averages(
    params: Sequence[Tensor], state: Mapping[Tensor, Any], read: Callable[[list[Any]], list[Any]]
) -> list[tuple[Tensor, Tensor]]:
    """Pairs each parameter with its average, and leaves out those that have not been stepped."""
    found = [(param, state[param]) for param in params if AVERAGE in state.get(param, ())]
    steps = read([entries.get(AVERAGED_STEPS) for _, entries in found])
    return [(p, own[AVERAGE]) for (p, own), count in zip(found, steps, strict=True) if count]

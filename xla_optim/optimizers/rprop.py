"""Rprop."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update
from xla_optim.rule import Hyper, NewState, Rule, State


class RpropRule(Rule):
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {**common.counted(param, "prev"), "step_size": ops.full_like(param, hyper.lr)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (shrink, grow), (smallest, largest) = hyper.etas, hyper.step_sizes
        agreement = grad * state["prev"]
        flipped = agreement < 0
        factor = ops.where(agreement > 0, grow, ops.where(flipped, shrink, 1))
        step_size = ops.minimum(ops.maximum(state["step_size"] * factor, smallest), largest)
        grad = ops.where(flipped, 0, grad)
        new = {"step": state["step"] + 1, "prev": grad, "step_size": step_size}
        return param - ops.sign(grad) * step_size, new

    def check_options(self, options: Mapping[str, Any]) -> None:
        common.check_non_negative(options, "lr")
        shrink, grow = options["etas"]
        if not 0 < shrink < 1 < grow:
            raise ValueError(f"Invalid eta values: {shrink}, {grow}")


class Rprop(Optimizer, torch.optim.Rprop):
    """`torch.optim.Rprop`: each element's step grows while its gradient keeps its sign.

    `size` starts at `lr` and `previous` at 0. Each step computes::

        agreement = grad * previous
        size *= where(agreement > 0, etas[1], where(agreement < 0, etas[0], 1))
        size = min(max(size, step_sizes[0]), step_sizes[1])
        previous = where(agreement < 0, 0, grad)
        p -= size * sign(previous)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The size of the first step.
        etas: The factors by which a step shrinks and grows.
        step_sizes: The smallest and the largest step.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Rprop(model.parameters(), lr=1e-2)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = RpropRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)

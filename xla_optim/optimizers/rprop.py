"""Rprop."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import Scalar, Update, check_non_negative, counted, own_options
from xla_optim.rule import Hyper, NewState, Rule, State


class RpropRule(Rule):
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {**counted(param, "prev"), "step_size": ops.full_like(param, hyper.lr)}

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
        check_non_negative(options, "lr")
        shrink, grow = options["etas"]
        if not 0 < shrink < 1 < grow:
            raise ValueError(f"Invalid eta values: {shrink}, {grow}")


class Rprop(Optimizer, torch.optim.Rprop):
    """`torch.optim.Rprop`: each element's step grows while its gradient keeps its sign."""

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
        super().__init__(params, own_options(locals()), **options)

"""RMSprop."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    average_of_squares,
    check_non_negative,
    counted,
    own_options,
    with_l2_penalty,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class RMSpropRule(Rule):
    static = ("centered",)
    switches = ("momentum",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        optional = {"momentum_buffer": hyper.has_used("momentum"), "grad_avg": hyper.centered}
        return counted(param, "square_avg", *(key for key, used in optional.items() if used))

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = with_l2_penalty(grad, param, hyper)
        variance = average_of_squares(state["square_avg"], grad, hyper.alpha)
        new = {"step": state["step"] + 1, "square_avg": variance}
        if hyper.centered:
            mean = new["grad_avg"] = ops.lerp(state["grad_avg"], grad, 1 - hyper.alpha)
            variance = variance - mean * mean
            if hyper.state_noise:  # Rounding could take the difference to zero, or below it.
                variance = ops.maximum(variance, hyper.state_noise * new["square_avg"])
        direction = grad / (ops.sqrt(variance) + hyper.eps)
        if hyper.has_used("momentum"):
            active, old = hyper.momentum > 0, state["momentum_buffer"]
            new["momentum_buffer"] = ops.where(active, hyper.momentum * old + direction, old)
            direction = ops.where(active, new["momentum_buffer"], direction)
        return param - hyper.lr * direction, new

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "eps", "momentum", "weight_decay", "alpha")


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`: ``p -= lr * grad / (sqrt(average of grad**2) + eps)``."""

    rule = RMSpropRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, own_options(locals()), **options)

"""Adadelta."""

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


class AdadeltaRule(Rule):
    def init(self, param: Value, hyper: Hyper) -> NewState:
        return counted(param, "square_avg", "acc_delta")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = with_l2_penalty(grad, param, hyper)
        square_avg = average_of_squares(state["square_avg"], grad, hyper.rho)
        delta = ops.sqrt((state["acc_delta"] + hyper.eps) / (square_avg + hyper.eps)) * grad
        acc_delta = average_of_squares(state["acc_delta"], delta, hyper.rho)
        new = {"step": state["step"] + 1, "square_avg": square_avg, "acc_delta": acc_delta}
        return param - hyper.lr * delta, new

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "rho", "eps", "weight_decay")
        if options["rho"] > 1:
            raise ValueError(f"Invalid rho value: {options['rho']}")


class Adadelta(Optimizer, torch.optim.Adadelta):
    """`torch.optim.Adadelta`: ``p -= lr * grad * rms(past updates) / rms(gradients)``."""

    rule = AdadeltaRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, own_options(locals()), **options)

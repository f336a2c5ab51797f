"""Averaged stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    check_non_negative,
    own_options,
    with_l2_penalty,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class ASGDRule(Rule):
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"step": 0, "eta": hyper.lr, "mu": 1.0, "ax": ops.zeros_like(param)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        step, eta, mu, average = state["step"] + 1, state["eta"], state["mu"], state["ax"]
        grad = with_l2_penalty(grad, param, hyper)
        param = param * (1 - hyper.lambd * eta) - eta * grad
        return param, {
            "step": step,
            "eta": hyper.lr / (1 + hyper.lambd * hyper.lr * step) ** hyper.alpha,
            "mu": 1 / ops.maximum(step - hyper.t0, 1),
            "ax": ops.where(mu != 1, average + mu * (param - average), param),
        }

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "weight_decay")


class ASGD(Optimizer, torch.optim.ASGD):
    """`torch.optim.ASGD`: SGD that keeps the mean of the parameters after step `t0` in ``ax``."""

    rule = ASGDRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, own_options(locals()), **options)

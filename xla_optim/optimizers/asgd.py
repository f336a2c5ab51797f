"""Averaged stochastic gradient descent."""

from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class ASGDRule(CheckedRule):
    non_negative = ("lr", "weight_decay")
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"step": 0, "eta": hyper.lr, "mu": 1.0, "ax": ops.zeros_like(param)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        step, eta, mu, average = state["step"] + 1, state["eta"], state["mu"], state["ax"]
        grad = common.with_l2_penalty(grad, param, hyper)
        param = param * (1 - hyper.lambd * eta) - eta * grad
        return param, {
            "step": step,
            "eta": hyper.lr / (1 + hyper.lambd * hyper.lr * step) ** hyper.alpha,
            "mu": 1 / ops.maximum(step - hyper.t0, 1),
            "ax": ops.where(mu != 1, average + mu * (param - average), param),
        }


class ASGD(Optimizer, torch.optim.ASGD):
    """`torch.optim.ASGD`: SGD that keeps the mean of the parameters in the state entry `ax`.

    `eta` starts at `lr` and `mu` at 1. Step `t` computes::

        g = grad + weight_decay * p
        p = p * (1 - lambd * eta) - eta * g
        ax += mu * (p - ax)
        eta = lr / (1 + lambd * lr * t) ** alpha
        mu = 1 / max(t - t0, 1)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The first step's learning rate.
        lambd, alpha: How fast the learning rate falls. `lambd` also shrinks `p`.
        t0: The step after which averaging starts.
        weight_decay: The strength of the L2 penalty.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.ASGD(model.parameters(), lr=1e-2, t0=1000)
        >>> loss.backward()
        >>> optimizer.step()
    """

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
        super().__init__(params, common.own_options(locals()), **options)

"""Adadelta."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update
from xla_optim.rule import Hyper, NewState, Rule, State


class AdadeltaRule(Rule):
    def init(self, param: Value, hyper: Hyper) -> NewState:
        return common.counted(param, "square_avg", "acc_delta")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = common.with_l2_penalty(grad, param, hyper)
        square_avg = common.average_of_squares(state["square_avg"], grad, hyper.rho)
        delta = ops.sqrt((state["acc_delta"] + hyper.eps) / (square_avg + hyper.eps)) * grad
        acc_delta = common.average_of_squares(state["acc_delta"], delta, hyper.rho)
        new = {"step": state["step"] + 1, "square_avg": square_avg, "acc_delta": acc_delta}
        return param - hyper.lr * delta, new

    def check_options(self, options: Mapping[str, Any]) -> None:
        common.check_non_negative(options, "lr", "rho", "eps", "weight_decay")
        if options["rho"] > 1:
            raise ValueError(f"Invalid rho value: {options['rho']}")


class Adadelta(Optimizer, torch.optim.Adadelta):
    """`torch.optim.Adadelta`: steps sized by the ratio of past updates to past gradients.

    Each step computes::

        g = grad + weight_decay * p
        v = rho * v + (1 - rho) * g**2
        delta = g * sqrt((u + eps) / (v + eps))
        u = rho * u + (1 - rho) * delta**2
        p -= lr * delta

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        rho: The decay rate of the averages `v` and `u`, which start at 0.
        eps: Keeps both sides of the ratio above zero, and so sets the size of the first steps.
        weight_decay: The strength of the L2 penalty.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Adadelta(model.parameters(), rho=0.95)
        >>> loss.backward()
        >>> optimizer.step()
    """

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
        super().__init__(params, common.own_options(locals()), **options)

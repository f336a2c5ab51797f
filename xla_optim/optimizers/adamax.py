"""Adamax."""

from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class AdamaxRule(CheckedRule):
    non_negative = ("lr", "eps", "weight_decay")
    has_betas = True

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return common.counted(param, "exp_avg", "exp_inf")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (beta1, beta2), step = hyper.betas, state["step"] + 1
        grad = common.with_l2_penalty(grad, param, hyper)
        exp_avg = ops.lerp(state["exp_avg"], grad, 1 - beta1)
        exp_inf = ops.maximum(beta2 * state["exp_inf"], abs(grad) + hyper.eps)
        param = param - hyper.lr / ops.bias_correction(beta1, step) * exp_avg / exp_inf
        return param, {"step": step, "exp_avg": exp_avg, "exp_inf": exp_inf}


class Adamax(Optimizer, torch.optim.Adamax):
    """`torch.optim.Adamax`: Adam with a decaying maximum in place of the root mean square.

    Step `t` computes::

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        u = max(beta2 * u, abs(g) + eps)
        p -= lr * m / (1 - beta1**t) / u

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2)`, the decay rates of `m` and `u`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: The strength of the L2 penalty.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Adamax(model.parameters(), lr=2e-3)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = AdamaxRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)

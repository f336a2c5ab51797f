"""NAdam."""

from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class NAdamRule(CheckedRule):
    non_negative = ("lr", "eps", "weight_decay", "momentum_decay")
    has_betas = True
    first_moment, second_moment = "exp_avg", "exp_avg_sq"
    static = ("decoupled_weight_decay",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"step": 0, "mu_product": 1.0, **common.counted(param, "exp_avg", "exp_avg_sq")}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        beta1, beta2 = hyper.betas
        param, grad = common.with_weight_decay(param, grad, hyper)
        step, exp_avg, exp_avg_sq = common.adam_moments(grad, state, hyper)
        mu, mu_next = (
            beta1 * (1 - 0.96 ** (t * hyper.momentum_decay) / 2) for t in (step, step + 1)
        )
        mu_product = state["mu_product"] * mu
        root = ops.sqrt(ops.bias_correction(beta2, step))
        now = hyper.lr * root * (1 - mu) / (1 - mu_product)
        ahead = hyper.lr * root * mu_next / (1 - mu_product * mu_next)
        param = param - (now * grad + ahead * exp_avg) / (ops.sqrt(exp_avg_sq) + hyper.eps * root)
        return param, {
            "step": step,
            "mu_product": mu_product,
            "exp_avg": exp_avg,
            "exp_avg_sq": exp_avg_sq,
        }


class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`: Adam with Nesterov momentum that warms up.

    `mu_product` starts at 1. Step `t` computes::

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        mu = beta1 * (1 - 0.96 ** (t * momentum_decay) / 2)
        mu_next = beta1 * (1 - 0.96 ** ((t + 1) * momentum_decay) / 2)
        mu_product *= mu
        blend = (1 - mu) * g / (1 - mu_product) + mu_next * m / (1 - mu_product * mu_next)
        p -= lr * blend / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2)`, the decay rates of the averages `m` and `v`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: The strength of the L2 penalty.
        momentum_decay: How fast the momentum `mu` rises from half of `beta1` to all of it.
        decoupled_weight_decay: Shrinks `p` as `AdamW` does, and leaves `g = grad`.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.NAdam(model.parameters(), lr=2e-3)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = NAdamRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 2e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)

"""NAdam."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    adam_moments,
    check_betas,
    check_non_negative,
    counted,
    own_options,
    with_weight_decay,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class NAdamRule(Rule):
    static = ("decoupled_weight_decay",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"step": 0, "mu_product": 1.0, **counted(param, "exp_avg", "exp_avg_sq")}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        beta1, beta2 = hyper.betas
        param, grad = with_weight_decay(param, grad, hyper)
        step, exp_avg, exp_avg_sq = adam_moments(grad, state, hyper)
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

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "eps", "weight_decay", "momentum_decay")
        check_betas(options["betas"])


class NAdam(Optimizer, torch.optim.NAdam):
    """`torch.optim.NAdam`: Adam with Nesterov momentum, which warms up by `momentum_decay`."""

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
        super().__init__(params, own_options(locals()), **options)

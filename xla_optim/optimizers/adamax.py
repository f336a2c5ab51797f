"""Adamax."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    check_betas,
    check_non_negative,
    counted,
    own_options,
    with_l2_penalty,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class AdamaxRule(Rule):
    def init(self, param: Value, hyper: Hyper) -> NewState:
        return counted(param, "exp_avg", "exp_inf")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (beta1, beta2), step = hyper.betas, state["step"] + 1
        grad = with_l2_penalty(grad, param, hyper)
        exp_avg = ops.lerp(state["exp_avg"], grad, 1 - beta1)
        exp_inf = ops.maximum(beta2 * state["exp_inf"], abs(grad) + hyper.eps)
        param = param - hyper.lr / ops.bias_correction(beta1, step) * exp_avg / exp_inf
        return param, {"step": step, "exp_avg": exp_avg, "exp_inf": exp_inf}

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "eps", "weight_decay")
        check_betas(options["betas"])


class Adamax(Optimizer, torch.optim.Adamax):
    """`torch.optim.Adamax`: Adam with a decaying maximum of ``|grad|`` in place of ``sqrt(v)``."""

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
        super().__init__(params, own_options(locals()), **options)

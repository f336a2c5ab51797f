"""LAMB (You et al., 2020, "Large Batch Optimization for Deep Learning")."""

from collections.abc import Mapping
from typing import Any, ClassVar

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
    with_l2_penalty,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class LAMBRule(Rule):
    static = ("trust_ratio",)
    extra_options: ClassVar = {"trust_ratio": True}
    foreign_options: ClassVar = {
        "always_adapt": "Give the groups without weight decay trust_ratio=False."
    }

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return counted(param, "exp_avg", "exp_avg_sq")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        step, exp_avg, exp_avg_sq = adam_moments(grad, state, hyper)
        # As factors: a kernel computes the direction twice, and divisions are most of its time.
        boost1, boost2 = (1 / ops.bias_correction(beta, step) for beta in hyper.betas)
        adam = boost1 * exp_avg / (ops.sqrt(boost2 * exp_avg_sq) + hyper.eps)
        direction = with_l2_penalty(adam, param, hyper)
        param_norm, direction_norm = ops.norm(param), ops.norm(direction)
        usable = (param_norm > 0) & (direction_norm > 0)
        trust: Value | float = ops.where(usable, param_norm, 1) / ops.where(
            usable, direction_norm, 1
        )
        trust = trust if hyper.trust_ratio else 1.0
        new = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        return param - hyper.lr * trust * direction, new

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "eps", "weight_decay")
        check_betas(options["betas"])


class LAMB(Optimizer):
    """``p -= lr * u * norm(p) / norm(u)``, where ``u`` is Adam's direction plus
    ``weight_decay * p``. The ratio is 1 where either norm is zero, and in a group with
    ``trust_ratio=False``.
    """

    rule = LAMBRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        **options: Any,
    ) -> None:
        super().__init__(params, own_options(locals()), **options)

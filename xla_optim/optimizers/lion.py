"""Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms")."""

from collections.abc import Mapping
from typing import Any

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    check_betas,
    check_non_negative,
    decayed,
    own_options,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class LionRule(Rule):
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"exp_avg": ops.zeros_like(param)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        blend, exp_avg = (ops.lerp(state["exp_avg"], grad, 1 - beta) for beta in hyper.betas)
        return decayed(param, hyper) - hyper.lr * ops.sign(blend), {"exp_avg": exp_avg}

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(options, "lr", "weight_decay")
        check_betas(options["betas"])


class Lion(Optimizer):
    """``p -= lr * (sign(beta1 * m + (1 - beta1) * grad) + weight_decay * p)``, where ``m`` is
    the average of the earlier gradients with decay beta2.
    """

    rule = LionRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-4,
        betas: tuple[Scalar, Scalar] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, own_options(locals()), **options)

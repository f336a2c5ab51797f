"""Lion (Chen et al., 2023, "Symbolic Discovery of Optimization Algorithms")."""

from typing import Any

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class LionRule(CheckedRule):
    non_negative = ("lr", "weight_decay")
    has_betas = True
    first_moment = "exp_avg"
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"exp_avg": ops.zeros_like(param)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        blend, exp_avg = (ops.lerp(state["exp_avg"], grad, 1 - beta) for beta in hyper.betas)
        return common.decayed(param, hyper) - hyper.lr * ops.sign(blend), {"exp_avg": exp_avg}


class Lion(Optimizer):
    """Steps of one size, along the sign of a blend of the gradient and its average.

    Each step computes::

        p = p * (1 - lr * weight_decay) - lr * sign(beta1 * m + (1 - beta1) * grad)
        m = beta2 * m + (1 - beta2) * grad

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The size of every element's step.
        betas: `(beta1, beta2)`, the share of `m` in the blend, and its decay rate. It starts at 0.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Lion(model.parameters(), lr=1e-4, weight_decay=0.1)
        >>> loss.backward()
        >>> optimizer.step()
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
        super().__init__(params, common.own_options(locals()), **options)

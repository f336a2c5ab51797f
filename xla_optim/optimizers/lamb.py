"""LAMB (You et al., 2020, "Large Batch Optimization for Deep Learning")."""

from typing import Any, ClassVar

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class LAMBRule(CheckedRule):
    non_negative = ("lr", "eps", "weight_decay")
    has_betas = True
    first_moment, second_moment = "exp_avg", "exp_avg_sq"
    static = ("trust_ratio",)
    extra_options: ClassVar = {"trust_ratio": True}
    foreign_options: ClassVar = {
        "always_adapt": "Give the groups without weight decay trust_ratio=False."
    }

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return common.counted(param, "exp_avg", "exp_avg_sq")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        step, exp_avg, exp_avg_sq = common.adam_moments(grad, state, hyper)
        # As factors: a kernel computes the direction twice, and divisions are most of its time.
        boost1, boost2 = (1 / ops.bias_correction(beta, step) for beta in hyper.betas)
        adam = boost1 * exp_avg / (ops.sqrt(boost2 * exp_avg_sq) + hyper.eps)
        direction = common.with_l2_penalty(adam, param, hyper)
        param_norm, direction_norm = ops.norm(param), ops.norm(direction)
        usable = (param_norm > 0) & (direction_norm > 0)
        trust: Value | float = ops.where(usable, param_norm, 1) / ops.where(
            usable, direction_norm, 1
        )
        trust = trust if hyper.trust_ratio else 1.0
        new = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        return param - hyper.lr * trust * direction, new


class LAMB(Optimizer):
    """Adam's direction, scaled for each tensor to that tensor's norm.

    Step `t` computes::

        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        u = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * p
        trust = norm(p) / norm(u) if trust_ratio and norm(p) > 0 and norm(u) > 0 else 1
        p -= lr * trust * u

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2)`, the decay rates of the averages `m` and `v`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: How much of `p` is added to the direction.
        trust_ratio: True by default. False suits a group of biases and normalisation weights.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.LAMB(model.parameters(), lr=2e-3)
        >>> loss.backward()
        >>> optimizer.step()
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
        super().__init__(params, common.own_options(locals()), **options)

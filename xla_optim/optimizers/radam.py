"""RAdam."""

from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class RAdamRule(CheckedRule):
    non_negative = ("lr", "eps", "weight_decay")
    has_betas = True
    first_moment, second_moment = "exp_avg", "exp_avg_sq"
    static = ("decoupled_weight_decay",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return common.counted(param, "exp_avg", "exp_avg_sq")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        param, grad = common.with_weight_decay(param, grad, hyper)
        step, exp_avg, exp_avg_sq = common.adam_moments(grad, state, hyper)
        correction1, correction2 = (ops.bias_correction(beta, step) for beta in hyper.betas)
        length, limit = _average_length(hyper.betas[1], step), 2 / (1 - hyper.betas[1]) - 1
        tractable = length > 5
        # Harmless stand-ins keep NaN out of the gradients of the branch not taken.
        length, limit = ops.where(tractable, length, 6), ops.where(tractable, limit, 6)
        rectifier = ops.sqrt(
            (length - 4) / (limit - 4) * (length - 2) / (limit - 2) * limit / length
        )
        step_size = hyper.lr / correction1
        adaptive_size = step_size * rectifier * ops.sqrt(correction2)
        adaptive = param - adaptive_size * exp_avg / (ops.sqrt(exp_avg_sq) + hyper.eps)
        param = ops.where(tractable, adaptive, param - step_size * exp_avg)
        return param, {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


def _average_length(beta: Value, step: Value) -> Value:
    """The paper's rho_t, rearranged.

    As published it is a small difference of two numbers near 2 / (1 - beta), which in float32
    can land on the wrong side of the threshold.
    """
    rate = -ops.log(beta) / 2
    return step + _langevin(rate) - step * _langevin(step * rate)


def _langevin(x: Value) -> Value:
    """coth(x) - 1 / x, from its continued fraction where the difference would cancel."""
    small = ops.minimum(x, 1)
    fraction: Value | float = 19
    for term in range(17, 1, -2):
        fraction = term + small * small / fraction
    coth = -2 / ops.expm1(-2 * x) - 1
    return ops.where(x < 1, small / fraction, coth - 1 / x)


class RAdam(Optimizer, torch.optim.RAdam):
    """`torch.optim.RAdam`: momentum alone until the variance can be trusted, then damped Adam.

    Step `t` computes::

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * t * beta2**t / (1 - beta2**t)
        u = m / (1 - beta1**t)
        if rho > 5:
            damping = sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
            u *= damping * sqrt(1 - beta2**t) / (sqrt(v) + eps)
        p -= lr * u

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2)`, the decay rates of the averages `m` and `v`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: The strength of the L2 penalty.
        decoupled_weight_decay: Shrinks `p` as `AdamW` does, and leaves `g = grad`.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.RAdam(model.parameters(), lr=1e-3)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = RAdamRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)

"""RMSprop."""

from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class RMSpropRule(CheckedRule):
    non_negative = ("lr", "eps", "momentum", "weight_decay", "alpha")
    static = ("centered",)
    switches = ("momentum",)
    second_moment = "square_avg"

    def second_moment_decay(self, hyper: Hyper) -> Value:
        alpha: Value = hyper.alpha
        return alpha

    too_fine_for_8_bits = ("centered",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        optional = {"momentum_buffer": hyper.has_used("momentum"), "grad_avg": hyper.centered}
        return common.counted(param, "square_avg", *(key for key, used in optional.items() if used))

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = common.with_l2_penalty(grad, param, hyper)
        variance = common.average_of_squares(state["square_avg"], grad, hyper.alpha)
        new = {"step": state["step"] + 1, "square_avg": variance}
        if hyper.centered:
            mean = new["grad_avg"] = ops.lerp(state["grad_avg"], grad, 1 - hyper.alpha)
            variance = variance - mean * mean
            if hyper.state_noise:  # Rounding could take the difference to zero, or below it.
                variance = ops.maximum(variance, hyper.state_noise * new["square_avg"])
        direction = grad / (ops.sqrt(variance) + hyper.eps)
        if hyper.has_used("momentum"):
            active, old = hyper.momentum > 0, state["momentum_buffer"]
            new["momentum_buffer"] = ops.where(active, hyper.momentum * old + direction, old)
            direction = ops.where(active, new["momentum_buffer"], direction)
        return param - hyper.lr * direction, new


class RMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`: the gradient, divided by its recent root mean square.

    Each step computes::

        g = grad + weight_decay * p
        v = alpha * v + (1 - alpha) * g**2
        if centered:
            m = alpha * m + (1 - alpha) * g
        u = g / (sqrt(v - m**2 if centered else v) + eps)
        if momentum > 0:
            u = b = momentum * b + u
        p -= lr * u

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        alpha: The decay rate of the averages `v` and `m`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: The strength of the L2 penalty.
        momentum: The decay rate of the buffer `b`, which starts at 0.
        centered: Divides by the standard deviation in place of the root mean square.
        foreach, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.RMSprop(model.parameters(), lr=1e-3, momentum=0.9)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = RMSpropRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)

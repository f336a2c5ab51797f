"""Adagrad."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from xla_optim import ops
from xla_optim.compat.tensors import is_xla
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params, init_state
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class AdagradRule(CheckedRule):
    non_negative = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"step": 0, "sum": ops.full_like(param, hyper.initial_accumulator_value)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = common.with_l2_penalty(grad, param, hyper)
        total = state["sum"] + grad * grad
        step_size = hyper.lr / (1 + state["step"] * hyper.lr_decay)
        param = param - step_size * grad / (ops.sqrt(total) + hyper.eps)
        return param, {"step": state["step"] + 1, "sum": total}

    def sparse_update(self, group: Mapping[str, Any]) -> Literal["rows"]:
        if group["weight_decay"]:
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        return "rows"


class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`: each element's steps shrink as its squared gradients add up.

    Step `t` computes::

        g = grad + weight_decay * p
        total += g**2
        p -= lr / (1 + (t - 1) * lr_decay) * g / (sqrt(total) + eps)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr, lr_decay: The first step's learning rate, and how fast it falls.
        weight_decay: The strength of the L2 penalty.
        initial_accumulator_value: The value at which `total` starts.
        eps: Keeps the divisor above zero.
        foreach, fused, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Adagrad(model.parameters(), lr=1e-2)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = AdagradRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
        # As in torch, the state exists from the start. On XLA the sharding may not be set yet.
        init_state(self, lambda p: not is_xla(p) and (p.is_floating_point() or p.is_complex()))

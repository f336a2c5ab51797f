"""Adagrad."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from xla_optim import ops
from xla_optim.compat.tensors import is_xla
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params, init_state
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    check_non_negative,
    own_options,
    with_l2_penalty,
)
from xla_optim.rule import Hyper, NewState, Rule, State


class AdagradRule(Rule):
    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"step": 0, "sum": ops.full_like(param, hyper.initial_accumulator_value)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = with_l2_penalty(grad, param, hyper)
        total = state["sum"] + grad * grad
        step_size = hyper.lr / (1 + state["step"] * hyper.lr_decay)
        param = param - step_size * grad / (ops.sqrt(total) + hyper.eps)
        return param, {"step": state["step"] + 1, "sum": total}

    def sparse_update(self, group: Mapping[str, Any]) -> Literal["rows"]:
        if group["weight_decay"]:
            raise RuntimeError("weight_decay option is not compatible with sparse gradients")
        return "rows"

    def check_options(self, options: Mapping[str, Any]) -> None:
        check_non_negative(
            options, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"
        )


class Adagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`: ``p -= lr * grad / (sqrt(sum of grad**2) + eps)``."""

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
        super().__init__(params, own_options(locals()), **options)
        # As in torch, the state exists from the start. On XLA the sharding may not be set yet.
        init_state(self, lambda p: not is_xla(p) and (p.is_floating_point() or p.is_complex()))

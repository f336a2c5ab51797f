"""Stochastic gradient descent."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class SGDRule(CheckedRule):
    non_negative = ("lr", "momentum", "weight_decay")
    static = ("nesterov",)
    switches = ("momentum", "dampening")
    start_markers = ("step",)
    divides_by_state = False

    def init(self, param: Value, hyper: Hyper) -> NewState:
        if not hyper.has_used("momentum"):
            return {}
        # The first step is not dampened, so dampening needs to know which one that is.
        step = {"step": 0} if hyper.has_used("dampening") else {}
        return {"momentum_buffer": ops.zeros_like(param), **step}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        grad = common.with_l2_penalty(grad, param, hyper)
        new = {}
        if hyper.has_used("momentum"):
            active, old, share = hyper.momentum != 0, state["momentum_buffer"], grad
            if hyper.has_used("dampening"):
                new["step"] = ops.where(active, state["step"] + 1, state["step"])
                share = ops.where(state["step"] == 0, 1, 1 - hyper.dampening) * grad
            buffer = new["momentum_buffer"] = ops.where(active, hyper.momentum * old + share, old)
            direction = grad + hyper.momentum * buffer if hyper.nesterov else buffer
            grad = ops.where(active, direction, grad)
        return param - hyper.lr * grad, new

    def sparse_update(self, group: Mapping[str, Any]) -> Literal["rows", "dense"]:
        return "dense" if group["momentum"] or group["weight_decay"] else "rows"

    def repair(self, state: dict[str, Any], expected: Mapping[str, object]) -> None:
        if "step" not in expected:
            return
        if "momentum_buffer" in state:
            state.setdefault("step", 1)
        else:
            state.pop("step", None)


class SGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`: gradient descent, with optional momentum.

    Step `t` computes::

        g = grad + weight_decay * p
        if momentum != 0:
            b = g if t == 1 else momentum * b + (1 - dampening) * g
            g = g + momentum * b if nesterov else b
        p -= lr * g

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        momentum, dampening: The decay rate of the buffer `b`, and the share of `g` kept out of it.
        weight_decay: The strength of the L2 penalty.
        nesterov: Looks one step ahead. It needs momentum and no dampening.
        foreach, fused, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = SGDRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

"""Muon."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value, round_to
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers._common import (
    Scalar,
    Update,
    check_bounds,
    decayed,
    own_options,
)
from xla_optim.rule import Hyper, NewState, Rule, State

_LR_ADJUSTMENTS = (None, "original", "match_rms_adamw")
_MAX_NS_STEPS = 99
_TorchMuon: Any = getattr(torch.optim, "Muon", torch.optim.Optimizer)  # New in torch 2.9.


class MuonRule(Rule):
    static = ("nesterov", "ns_steps")
    _divides_by_state = False
    _foreign_options: ClassVar = {
        "use_muon": "Every parameter gets Muon's update: give the others to an AdamW."
    }

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return {"momentum_buffer": ops.zeros_like(param)}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        buffer = ops.lerp(state["momentum_buffer"], grad, 1 - hyper.momentum)
        direction = ops.lerp(grad, buffer, hyper.momentum) if hyper.nesterov else buffer
        rows, columns = param.shape
        if rows > columns:  # The Gram matrix of the wide form is the smaller one.
            direction = _orthogonalized(direction.T, hyper).T
        else:
            direction = _orthogonalized(direction, hyper)
        if hyper.adjust_lr_fn == "match_rms_adamw":
            adjustment = 0.2 * math.sqrt(max(rows, columns))
        else:
            adjustment = math.sqrt(max(1, rows / max(1, columns)))
        param = decayed(param, hyper) - hyper.lr * adjustment * direction
        return param, {"momentum_buffer": buffer}

    def _check_options(self, options: Mapping[str, Any]) -> None:
        check_bounds(
            ("Learning rate", options["lr"], ">=", 0),
            ("momentum", options["momentum"], ">=", 0),
            ("weight decay", options["weight_decay"], ">=", 0),
        )

    def _check_group(self, group: Mapping[str, Any]) -> None:
        if group["adjust_lr_fn"] not in _LR_ADJUSTMENTS:
            raise ValueError(
                f"Adjust learning rate function {group['adjust_lr_fn']} is not supported"
            )
        if group["ns_steps"] > _MAX_NS_STEPS or len(group["ns_coefficients"]) != 3:
            raise ValueError(f"Muon takes at most {_MAX_NS_STEPS} ns_steps, and 3 ns_coefficients")
        for param in group["params"]:
            if param.ndim != 2:
                raise ValueError(
                    f"Muon only supports 2D parameters, and got shape {tuple(param.shape)}"
                )


def _orthogonalized(x: Value, hyper: Hyper) -> Value:
    """Newton-Schulz iteration in bfloat16, rounded at the same points as torch's."""
    a, b, c = hyper.ns_coefficients
    x = _rounded(x)
    x = _rounded(x / _rounded(ops.maximum(ops.norm(x), hyper.eps)))
    for _ in range(hyper.ns_steps):
        gram = ops.matmul(x, x.T, dtype=torch.bfloat16)
        polynomial = ops.addmm(gram, gram, gram, beta=b, alpha=c, dtype=torch.bfloat16)
        x = ops.addmm(x, polynomial, x, beta=a, alpha=1, dtype=torch.bfloat16)
    return x


def _rounded(x: Value) -> Value:
    return round_to(x, torch.bfloat16)


class Muon(Optimizer, _TorchMuon):  # type: ignore[misc]
    """`torch.optim.Muon`: momentum, made orthogonal before it is applied. Matrices only."""

    rule = MuonRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, own_options(locals()), **options)

"""Adafactor as the transformers library has it, which is what T5 was trained with."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update, at_least, rms
from xla_optim.options import check_number
from xla_optim.rule import Hyper, NewState, Rule, State

_FACTORS = (("exp_avg_sq_row", -1), ("exp_avg_sq_col", -2))
_LARGEST_RELATIVE_STEP, _WARM_UP_RATE = 1e-2, 1e-6


class TransformersAdafactorRule(Rule):
    static = ("scale_parameter", "relative_step", "warmup_init")
    wide_state = ("exp_avg", "exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "RMS")

    def init(self, param: Value, hyper: Hyper) -> NewState:
        state: dict[str, Value | float] = {"step": 0}
        if hyper.beta1 is not None:
            state["exp_avg"] = ops.zeros_like(param)
        if param.ndim < 2:
            state["exp_avg_sq"] = ops.zeros_like(param)
        else:
            *leading, rows, columns = param.shape
            state["exp_avg_sq_row"] = ops.zeros((*leading, rows))
            state["exp_avg_sq_col"] = ops.zeros((*leading, columns))
        return {**state, "RMS": ops.zeros(())}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        step = state["step"] + 1
        new, weight = {"step": step, "RMS": rms(param)}, step**hyper.decay_rate
        if param.ndim < 2:
            squares = grad * grad + hyper.eps[0]
            new["exp_avg_sq"] = (1 - weight) * state["exp_avg_sq"] + weight * squares
            direction = grad / ops.sqrt(new["exp_avg_sq"])
        else:
            factors = []
            for key, dim in _FACTORS:
                squares = ops.norm(grad, dim) ** 2 / grad.shape[dim] + hyper.eps[0]
                factors.append((1 - weight) * state[key].reshape(squares.shape) + weight * squares)
                new[key] = factors[-1].reshape(state[key].shape)
            rows, columns = factors
            # Apart, because the product of two factors near eps would underflow.
            direction = grad * (1 / ops.sqrt(rows / ops.mean(rows, -2))) * (1 / ops.sqrt(columns))
        lr = hyper.lr
        if hyper.relative_step:
            limit = _WARM_UP_RATE * step if hyper.warmup_init else _LARGEST_RELATIVE_STEP
            lr = ops.minimum(limit, 1 / ops.sqrt(step))
        if hyper.scale_parameter:
            lr = lr * at_least(new["RMS"], hyper.eps[1])
        change = direction * (lr / ops.maximum(rms(direction) / hyper.clip_threshold, 1))
        if hyper.beta1 is not None:
            change = new["exp_avg"] = hyper.beta1 * state["exp_avg"] + (1 - hyper.beta1) * change
        shrunk = ops.where(hyper.weight_decay != 0, param * (1 - hyper.weight_decay * lr), param)
        return shrunk - change, new

    def check_group(self, group: Mapping[str, Any]) -> None:
        if not group["relative_step"]:
            check_number("lr", group["lr"], " with relative_step=False")

    def repair(self, state: dict[str, Any], expected: Mapping[str, object]) -> None:
        if isinstance(state.get("RMS"), numbers.Real):
            state["RMS"] = torch.tensor(float(state["RMS"]), device="cpu")


class TransformersAdafactor(Optimizer):
    """`transformers.Adafactor`, with its arguments and its state. Torch's is another algorithm.

    Means keep their axis, and `rms` is the root mean square of a tensor. Step `t` computes::

        w, squares = t**decay_rate, grad**2 + eps[0]
        if p.ndim < 2:
            v = (1 - w) * v + w * squares
        else:
            row = (1 - w) * row + w * mean(squares, -1)
            col = (1 - w) * col + w * mean(squares, -2)
            v = row * col / mean(row, -2)
        rate = min(1e-6 * t if warmup_init else 1e-2, 1 / sqrt(t)) if relative_step else lr
        if scale_parameter:
            rate = rate * max(rms(p), eps[1])
        u = grad / sqrt(v)
        u = rate * u / max(rms(u) / clip_threshold, 1)
        if beta1 is not None:
            u = m = beta1 * m + (1 - beta1) * u
        p = p * (1 - rate * weight_decay) - u

    Args:
        params: The parameters, or dicts that define groups of them.
        lr, relative_step, warmup_init: A learning rate, or else the built-in schedule and warm-up.
        eps: What is added to the squared gradients, and the floor of the parameter's size.
        clip_threshold: The `rms` at which an update is clipped.
        decay_rate: The exponent by which the weight of a new gradient falls.
        beta1: The decay rate of `m`, which starts at 0. None saves that state.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        scale_parameter: Makes steps relative to the parameter's size.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.TransformersAdafactor(model.parameters())
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = TransformersAdafactorRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
        if relative_step and lr is not None:
            raise ValueError("`lr` has no effect with `relative_step=True`. Pass only one of them.")
        if warmup_init and not relative_step:
            raise ValueError(
                "`warmup_init=True` warms up the relative step, so needs `relative_step`"
            )

    @staticmethod
    def _get_lr(group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        """The last step's rate, which transformers' `AdafactorSchedule` logs."""
        lr, step = group["lr"], state["step"]
        if group["relative_step"]:
            limit = _WARM_UP_RATE * step if group["warmup_init"] else _LARGEST_RELATIVE_STEP
            lr = step.rsqrt().clamp(max=limit)
        return state["RMS"].clamp(min=group["eps"][1]) * lr if group["scale_parameter"] else lr

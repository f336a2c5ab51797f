"""Adafactor."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update, at_least, rms
from xla_optim.rule import Hyper, NewState, Rule, State

_USE_THE_OTHER = (
    "It is an option of transformers' Adafactor, which is another algorithm: use "
    "xla_optim.TransformersAdafactor."
)


class AdafactorRule(Rule):
    foreign_options: ClassVar = dict.fromkeys(
        (
            "relative_step",
            "scale_parameter",
            "warmup_init",
            "clip_threshold",
            "decay_rate",
            "beta1",
        ),
        _USE_THE_OTHER,
    )

    def init(self, param: Value, hyper: Hyper) -> NewState:
        if param.ndim < 2:
            return common.counted(param, "variance")
        *leading, rows, columns = param.shape
        row_var, col_var = ops.zeros((*leading, rows, 1)), ops.zeros((*leading, 1, columns))
        return {"step": 0, "row_var": row_var, "col_var": col_var}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        eps1, eps2 = hyper.eps
        eps1 = torch.finfo(hyper.training_dtype).eps if eps1 is None else eps1
        step = state["step"] + 1
        new, weight = {"step": step}, step**hyper.beta2_decay
        if param.ndim < 2:
            variance = new["variance"] = ops.lerp(state["variance"], grad * grad, weight)
            scale = 1 / ops.sqrt(variance)
        else:
            for key, dim in (("row_var", -1), ("col_var", -2)):
                new[key] = ops.lerp(state[key], ops.norm(grad, dim) ** 2 / grad.shape[dim], weight)
            row_mean = ops.maximum(ops.mean(new["row_var"], -2), eps1)
            # The roots are taken of the factors, which leaves only products for the elements.
            scale = (1 / ops.sqrt(new["row_var"] / row_mean)) * (1 / ops.sqrt(new["col_var"]))
        direction = grad * ops.minimum(scale, 1 / eps1)
        step_size = at_least(rms(param), eps2) * ops.minimum(hyper.lr, 1 / ops.sqrt(step))
        step_size = step_size / at_least(rms(direction) / hyper.d, 1)
        return common.decayed(param, hyper) - step_size * direction, new

    def check_options(self, options: Mapping[str, Any]) -> None:
        common.check_bounds(
            ("Learning rate", options["lr"], ">=", 0),
            ("beta2_decay", options["beta2_decay"], "<=", 0),
            ("epsilon1", options["eps"][0] or 0, ">=", 0),
            ("epsilon2", options["eps"][1], ">=", 0),
            ("Clipping threshold d", options["d"], ">=", 1),
            ("weight_decay", options["weight_decay"], ">=", 0),
        )


class Adafactor(Optimizer, torch.optim.Adafactor):
    """`torch.optim.Adafactor`: steps relative to `p`, with one second moment per row and column.

    Means keep their axis, and `rms` is the root mean square of a tensor. Step `t` computes::

        w = t**beta2_decay
        if p.ndim < 2:
            v = (1 - w) * v + w * grad**2
        else:
            row = (1 - w) * row + w * mean(grad**2, -1)
            col = (1 - w) * col + w * mean(grad**2, -2)
            v = row * col / max(mean(row, -2), eps[0])
        u = grad / max(sqrt(v), eps[0])
        size = max(rms(p), eps[1]) * min(lr, 1 / sqrt(t))
        p = p * (1 - lr * weight_decay) - size * u / max(rms(u) / d, 1)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The largest step, as a share of the parameter's size.
        beta2_decay: The exponent by which the weight of a new gradient falls.
        eps: The floors of the divisors (None is the dtype's epsilon) and of the parameter's size.
        d: The `rms` at which an update is clipped.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        foreach, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Adafactor(model.parameters(), lr=1e-2)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = AdafactorRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults = common.own_options(locals())
        theirs = ["lr=None"] * (lr is None) + [
            x for x in options if x in AdafactorRule.foreign_options
        ]
        if theirs:
            raise TypeError(f"Adafactor does not take {theirs[0]}. {_USE_THE_OTHER}")
        super().__init__(params, defaults, **options)

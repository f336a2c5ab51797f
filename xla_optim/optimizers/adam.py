"""Adam and AdamW."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from xla_optim import ops
from xla_optim.compat.tensors import is_xla
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import CheckedRule, Scalar, Update
from xla_optim.rule import Hyper, NewState, State


class AdamRule(CheckedRule):
    non_negative = ("lr", "eps", "weight_decay")
    has_betas = True
    first_moment, second_moment = "exp_avg", "exp_avg_sq"
    static = ("amsgrad", "decoupled_weight_decay")
    foreign_options: ClassVar = {"momentum_decay": "It is an option of NAdam: use that class."}
    too_fine_for_8_bits = ("amsgrad",)

    def init(self, param: Value, hyper: Hyper) -> NewState:
        largest = ["max_exp_avg_sq"] if hyper.amsgrad else []
        return common.counted(param, "exp_avg", "exp_avg_sq", *largest)

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        param, grad = common.with_weight_decay(param, grad, hyper)
        step, exp_avg, exp_avg_sq = common.adam_moments(grad, state, hyper)
        new = {"step": step, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        if hyper.amsgrad:
            exp_avg_sq = new["max_exp_avg_sq"] = ops.maximum(state["max_exp_avg_sq"], exp_avg_sq)
        correction1, correction2 = (ops.bias_correction(beta, step) for beta in hyper.betas)
        # The second correction goes on the scalars, which saves a coefficient and a product.
        root = ops.sqrt(correction2)
        step_size, eps = hyper.lr / correction1 * root, hyper.eps * root
        return param - step_size * exp_avg / (ops.sqrt(exp_avg_sq) + eps), new


class Adam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`: the average gradient, divided by its root mean square.

    Step `t` computes::

        g = grad + weight_decay * p
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        p -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2)`, the decay rates of the averages `m` and `v`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: The strength of the L2 penalty.
        amsgrad: Divides by the largest `v` so far in place of the current one.
        decoupled_weight_decay: Shrinks `p` as `AdamW` does, and leaves `g = grad`.
        foreach, fused, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Adam(model.parameters(), lr=1e-3)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = AdamRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
        if {isinstance(beta, Tensor) for beta in betas} == {True, False}:
            raise ValueError("betas must be either both floats or both Tensors")
        # torch's restriction, kept off XLA so that a script stays valid for both.
        on_xla = any(is_xla(param) for group in self.param_groups for param in group["params"])
        for name, value in (("lr", lr), ("betas[0]", betas[0])):
            if foreach and not (capturable or on_xla) and isinstance(value, Tensor):
                raise ValueError(
                    f"{name} as a Tensor is not supported for capturable=False and foreach=True"
                )


class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW`: Adam, with weight decay that bypasses the averages.

    Step `t` computes::

        p *= 1 - lr * weight_decay
        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        p -= lr * m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2)`, the decay rates of the averages `m` and `v`, which start at 0.
        eps: Keeps the divisor above zero.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        amsgrad: Divides by the largest `v` so far in place of the current one.
        foreach, fused, capturable, differentiable, maximize, **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.AdamW(model.parameters(), lr=3e-4, max_grad_norm=1.0)
        >>> loss.backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[Scalar, Scalar] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = common.own_options(locals())
        # Accepted so that `AdamW(params, **optimizer.defaults)` works.
        if not options.pop("decoupled_weight_decay", True):
            raise ValueError("AdamW always decouples weight decay. Use Adam for an L2 penalty.")
        super().__init__(params, decoupled_weight_decay=True, **defaults, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # As in torch, even after loading Adam's checkpoint.
            group["decoupled_weight_decay"] = True

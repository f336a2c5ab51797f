"""AdEMAMix (Pagliardini et al., 2024, "The AdEMAMix Optimizer: Better, Faster, Older")."""

from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update
from xla_optim.rule import Hyper, NewState, Rule, State


class AdEMAMixRule(Rule):
    first_moment, second_moment = "exp_avg", "exp_avg_sq"

    def init(self, param: Value, hyper: Hyper) -> NewState:
        return common.counted(param, "exp_avg", "exp_avg_sq", "exp_avg_slow")

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (beta1, beta2, beta3), alpha, step = hyper.betas, hyper.alpha, state["step"] + 1
        # In logarithms, because float32 would lose most digits of 1 - beta3.
        log_beta3 = ops.log(beta3)
        if hyper.beta3_warmup is not None:
            done = step / hyper.beta3_warmup
            rising = 1 / ((1 - done) / ops.log(beta1) + done / log_beta3)
            log_beta3 = ops.where(done < 1, ops.minimum(rising, log_beta3), log_beta3)
        if hyper.alpha_warmup is not None:
            alpha = alpha * ops.minimum(step / hyper.alpha_warmup, 1)
        fast = ops.lerp(state["exp_avg"], grad, 1 - beta1)
        slow = ops.lerp(state["exp_avg_slow"], grad, -ops.expm1(log_beta3))
        squares = common.average_of_squares(state["exp_avg_sq"], grad, beta2)
        root = ops.sqrt(ops.bias_correction(beta2, step))
        rate = hyper.lr * root
        change = rate / ops.bias_correction(beta1, step) * fast + rate * alpha * slow
        param = common.decayed(param, hyper) - change / (ops.sqrt(squares) + hyper.eps * root)
        return param, {"step": step, "exp_avg": fast, "exp_avg_sq": squares, "exp_avg_slow": slow}

    def check_options(self, options: Mapping[str, Any]) -> None:
        warmups = [name for name in ("beta3_warmup", "alpha_warmup") if options[name] is not None]
        common.check_non_negative(options, "lr", "eps", "weight_decay", "alpha", *warmups)
        common.check_betas(options["betas"], count=3)

    def repair_group(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """The authors' code has another name for the fast average, and keeps it only if needed."""
        for state in states:
            if "exp_avg_fast" in state and "exp_avg" not in state:
                state["exp_avg"] = state.pop("exp_avg_fast")
            if state.get("exp_avg") is None and "exp_avg_sq" in state and group["betas"][0] == 0:
                state["exp_avg"] = torch.zeros_like(state["exp_avg_sq"])


class AdEMAMix(Optimizer):
    """AdamW with a second, slow average of the gradient, which remembers thousands of steps.

    Step `t` computes::

        a = alpha * min(t / alpha_warmup, 1) if alpha_warmup else alpha
        f = min(t / beta3_warmup, 1) if beta3_warmup else 1
        decay = min(exp(1 / ((1 - f) / log(beta1) + f / log(beta3))), beta3)
        m = beta1 * m + (1 - beta1) * grad
        b = decay * b + (1 - decay) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        u = (m / (1 - beta1**t) + a * b) / (sqrt(v / (1 - beta2**t)) + eps)
        p -= lr * (u + weight_decay * p)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: The learning rate.
        betas: `(beta1, beta2, beta3)`, the decay rates of `m`, `v` and `b`, which start at 0.
        alpha: The weight of the slow average `b`. The authors' code has a default of 2.
        beta3_warmup, alpha_warmup: The steps over which `b`'s half-life rises from `m`'s, and its
            weight from 0. The paper sets both to the length of the run, which keeps it stable.
        eps: Keeps the divisor above zero.
        weight_decay: The share of `p` that a step removes, per unit of learning rate.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.AdEMAMix(model.parameters(), beta3_warmup=9000, alpha_warmup=9000)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = AdEMAMixRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)

"""Prodigy (Mishchenko and Defazio, 2024, "An Expeditiously Adaptive Parameter-Free Learner")."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from xla_optim import ops
from xla_optim.ir.graph import Value
from xla_optim.optimizer import Optimizer, Params
from xla_optim.optimizers import _common as common
from xla_optim.optimizers._common import Scalar, Update
from xla_optim.rule import Hyper, NewState, Rule, State


class ProdigyRule(Rule):
    static = ("slice_p", "decouple", "use_bias_correction", "safeguard_warmup", "fsdp_in_use")
    optimizer_options = (
        "betas",
        "beta3",
        "decouple",
        "use_bias_correction",
        "d0",
        "d_coef",
        "growth_rate",
    )
    exact_state = ("p0",)  # The first steps move the weights by far less than bfloat16 can tell.
    flat_in_checkpoints = ("s", "p0")

    def init(self, param: Value, hyper: Hyper) -> NewState:
        sampled = ops.zeros_like(_sample(param, hyper))
        return {
            "step": 0,
            "s": sampled,
            "p0": sampled,
            **common.counted(param, "exp_avg", "exp_avg_sq"),
        }

    def init_optimizer(self, options: Mapping[str, Any]) -> Mapping[str, float]:
        d0 = float(options["d0"])
        return {"k": 0, "d": d0, "d_max": d0, "d_hat": d0, "d_numerator": 0.0, "d_denom": 0.0}

    def update(self, param: Value, grad: Value, state: State, hyper: Hyper) -> Update:
        (beta1, beta2), d, is_active = hyper.betas, state["d"], hyper.lr > 0
        beta3 = ops.sqrt(beta2) if hyper.beta3 is None else hyper.beta3
        # A group with a rate of 0 gathers nothing. As in prodigyopt, it moves at the others' rate.
        others = ops.sum_all(hyper.lr, "prodigy rates") / ops.sum_all(is_active, "prodigy active")
        unit = d
        if hyper.use_bias_correction:
            first, second = (ops.bias_correction(beta, state["k"] + 1) for beta in hyper.betas)
            unit = d * ops.sqrt(second) / first
        if not hyper.decouple:
            grad = common.with_l2_penalty(grad, param, hyper)

        def gather(key: str, decay: Value, term: Value) -> Value:
            return ops.where(is_active, decay * state[key] + term, state[key])

        # The first step copies the weights, which may be loaded after the state is made.
        weights, slope = _sample(param, hyper), _sample(grad, hyper)
        start = ops.where(state["step"] == 0, weights, state["p0"])
        weight = d / hyper.d0 * unit * hyper.lr
        s = gather("s", beta3, (d / hyper.d0 * d if hyper.safeguard_warmup else weight) * slope)
        exp_avg = gather("exp_avg", beta1, d * (1 - beta1) * grad)
        exp_avg_sq = gather("exp_avg_sq", beta2, d * d * (1 - beta2) * grad * grad)
        gain = ops.sum_all(
            ops.where(is_active, weight * (slope * (start - weights)), 0), "prodigy gain"
        )
        spread = ops.sum_all(ops.where(is_active, abs(s), 0), "prodigy spread")
        shared = _estimate(state, beta3 * state["d_numerator"] + gain, spread, hyper)

        rate = unit * ops.where(is_active, hyper.lr, others)
        moved = param
        if hyper.decouple:
            moved = ops.where(
                hyper.weight_decay != 0, param - hyper.weight_decay * rate * param, param
            )
        # Without momentum, prodigyopt scales the gradient by the new estimate.
        boost = ops.where(beta1 > 0, 1, shared["d"] / d)
        moved = moved - rate * boost * exp_avg / (ops.sqrt(exp_avg_sq) + shared["d"] * hyper.eps)
        is_idle = spread == 0  # There has been no gradient yet, or all rates are 0.
        counted = {**shared, "step": state["step"] + 1}
        new = {key: ops.where(is_idle, state[key], value) for key, value in counted.items()}
        new |= {"s": s, "p0": start, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
        return ops.where(is_idle, param, moved), new

    def check_options(self, options: Mapping[str, Any]) -> None:
        optional = ["beta3"] * (options["beta3"] is not None)
        names = ("lr", "eps", "weight_decay", "d0", "d_coef", "growth_rate", *optional)
        common.check_non_negative(options, *names)
        common.check_betas(options["betas"])
        if zeros := [name for name in ("d0", "eps") if options[name] == 0]:
            raise ValueError(f"{zeros[0]} must be above 0")

    def check_group(self, group: Mapping[str, Any]) -> None:
        if not (isinstance(stride := group["slice_p"], numbers.Integral) and int(stride) > 0):
            raise ValueError(f"slice_p must be a whole number from 1 up, not {stride!r}")
        if group["fsdp_in_use"]:
            raise ValueError(
                "Prodigy does not add up its sums over the ranks of torch's first FSDP. Shard with "
                "FSDP2 or SPMD, and leave fsdp_in_use out."
            )

    def repair_group(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """prodigyopt has two of its numbers only after a step, and `exp_avg` only with momentum."""
        if "d" in group:
            group.setdefault("d_hat", group["d"])
            group.setdefault("d_denom", 0.0)
        for state in states:
            if "exp_avg" not in state and "exp_avg_sq" in state and group["betas"][0] == 0:
                state["exp_avg"] = torch.zeros_like(state["exp_avg_sq"])

    def repair(self, state: dict[str, Any], expected: Mapping[str, object]) -> None:
        """For weights that began as zeros, prodigyopt keeps a single zero."""
        start, s = state.get("p0"), state.get("s")
        if (
            isinstance(start, torch.Tensor)
            and isinstance(s, torch.Tensor)
            and start.ndim == 0 < s.ndim
        ):
            state["p0"] = torch.zeros_like(s)


def _sample(x: Value, hyper: Hyper) -> Value:
    return x if hyper.slice_p == 1 else ops.every_nth(x, hyper.slice_p)


def _estimate(state: State, numerator: Value, denominator: Value, hyper: Hyper) -> dict[str, Value]:
    """The new estimate `d` of the distance to the solution, with the numbers behind it."""
    d, d_hat = state["d"], hyper.d_coef * numerator / denominator
    is_first = abs(d - hyper.d0) <= 1e-7 * hyper.d0  # A device has rounded `d` to float32.
    d = ops.where(is_first, common.at_least(d_hat, d), d)
    d_max = common.at_least(d_hat, state["d_max"])
    return {
        "k": state["k"] + 1,
        "d": ops.minimum(d_max, d * hyper.growth_rate),
        "d_max": d_max,
        "d_hat": d_hat,
        "d_numerator": numerator,
        "d_denom": denominator,
    }


class Prodigy(Optimizer):
    """Adam that estimates its own learning rate, `group["d"]`. Leave `lr` at 1, or schedule it.

    `d` starts at `d0`, `p0` is the first `p`, and the sums are over all parameters. With the
    default options, each step computes::

        m = beta1 * m + (1 - beta1) * d * grad
        v = beta2 * v + (1 - beta2) * d**2 * grad**2
        s = sqrt(beta2) * s + lr * d**2 / d0 * grad
        r = sqrt(beta2) * r + lr * d**2 / d0 * sum(grad * (p0 - p))
        rate, d = lr * d, max(d, d_coef * r / sum(abs(s)))
        p -= rate * (m / (sqrt(v) + d * eps) + weight_decay * p)

    Args:
        params: The parameters, or dicts that define groups of them.
        lr: A factor on the estimate. A group with 0 gathers no gradients.
        betas, beta3: The decay rates of `m` and `v`, and of `s` and `r` if not `sqrt(beta2)`.
        eps: Keeps the divisor above zero.
        weight_decay, decouple: The decay, and whether it is as in AdamW or an L2 penalty.
        use_bias_correction: Multiplies the rate by Adam's bias correction.
        safeguard_warmup: Leaves `lr` out of `s`, so that a warm-up does not inflate `d`.
        d0, d_coef, growth_rate: The first estimate, a factor on later ones, and the most by which
            `d` may be multiplied in a step.
        fsdp_in_use: Must be False. FSDP2 and SPMD need no flag.
        slice_p: Takes the sums over every so many elements, which shrinks `s` and `p0`.
        **options: See `xla_optim.Optimizer`.

    Example:
        >>> optimizer = xla_optim.Prodigy(model.parameters(), weight_decay=0.01)
        >>> loss.backward()
        >>> optimizer.step()
    """

    rule = ProdigyRule()

    def __init__(
        self,
        params: Params,
        lr: Scalar = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(params, common.own_options(locals()), **options)
        self.d0 = d0
